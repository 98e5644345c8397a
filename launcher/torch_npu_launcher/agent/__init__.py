"""One node's elastic agent: the loop over rounds, and what it learns and reports."""
