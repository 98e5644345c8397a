"""Other people's training frameworks, as their users start them. See docs/frameworks.md."""
