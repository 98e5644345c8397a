"""Other people's training frameworks, as their users start them. See docs/guides/frameworks.md."""
