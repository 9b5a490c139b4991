"""The routes that read what a team has done: its runs, their traces, denials and logs, its usage and its images."""
