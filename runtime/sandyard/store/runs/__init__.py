"""Runs: what is known of a team's workspaces, running or ended, for as long as their traces are kept."""
