"""E2B's routes for templates. `builds` has those that make one, and `templates` those that list, tag and delete."""
