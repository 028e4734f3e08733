"""The rules of docs/architecture.md that import-linter cannot check."""
