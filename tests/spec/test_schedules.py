import pytest

from sandyard.spec.schedules import check_schedule, longest_gap


@pytest.mark.parametrize(
    ("schedule", "hours"),
    [
        ("rate(7 days)", 7 * 24),
        ("cron(0 2 1/1 * ? *)", 24),
        ("cron(0 0/6 * * ? *)", 6),
        ("cron(0,30 9-17 ? * mon-fri *)", 63.5),
        ("cron(0 2 1,15 * ? *)", 17 * 24),
        ("cron(0 2 ? * L *)", 7 * 24),
        ("cron(0 2 LW * ? *)", 33 * 24),
        ("cron(0 2 1 1/3 ? *)", 92 * 24),
        ("cron(0 2 29 FEB ? *)", 1461 * 24),
        ("cron(0 2 * * ? 2150)", 24),
    ],
)
def test_the_longest_gap_between_two_runs(schedule, hours):
    assert longest_gap(check_schedule(schedule)) == hours * 3600


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("60 2 * * ? *", "minute value '60'"),
        ("0 24 * * ? *", "hour value '24'"),
        ("0 2 32 * ? *", "day-of-month value '32'"),
        ("0 2 * 13 ? *", "month value '13'"),
        ("0 2 ? * 0 *", "day-of-week value '0'"),
        ("0 2 ? * MONDAY *", "day-of-week value 'MONDAY'"),
        ("*/0 2 * * ? *", "step must be positive"),
        ("0 2 * * *", "six cron fields"),
        ("0 2 30 FEB ? *", "still to come"),
        ("0 2 * * ? 2020", "still to come"),
    ],
)
def test_a_cron_that_aws_refuses_or_that_never_fires_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        check_schedule(f"cron({fields})")
