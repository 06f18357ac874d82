"""Project -> binaries -> wheel. Private."""
