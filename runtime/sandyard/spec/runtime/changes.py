"""Where comparisons of disks are kept, and how long they may take."""

CHANGES_PREFIX = "changes/"
REPORTS_PREFIX = CHANGES_PREFIX + "reports/"
IMAGE_INDEXES_PREFIX = CHANGES_PREFIX + "indexes/"
# Either is made again when it is next needed.
KEEP_REPORTS_DAYS, KEEP_IMAGE_INDEXES_DAYS = 1, 30

COMPARISON_SECONDS = 540
FUNCTION_SECONDS = COMPARISON_SECONDS + 60
LEASE_PREFIX = "changes#"
