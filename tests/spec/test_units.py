import pytest

from sandyard.spec.units import DAY, GIB, parse_duration, parse_duration_with_unit, parse_size


@pytest.mark.parametrize("typed", ["12GiB", "12G", "12 gb", " 12 GB ", "12288MiB", "12Gi", "12.0g", 12 * GIB])
def test_sizes(typed):
    assert parse_size(typed) == 12 * GIB


@pytest.mark.parametrize("typed", ["90m", "1h30m", "1h 30 min", "1H30M", "1.5 hours", "5400", 5400, "5400S"])
def test_durations(typed):
    assert parse_duration(typed) == 5400


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("typed", ["", "-1", "1,5", "many", "1 2", "1h30", "5 eons", True, None, "1" * 5000])
def test_what_is_unclear_is_refused_with_an_example(parse, typed):
    with pytest.raises(ValueError, match="such as"):
        parse(typed)


@pytest.mark.parametrize(
    ("typed", "days"),
    [("2w", 14), ("1 Week", 7), ("3mo", 90), ("6 months", 180), ("1y", 365), ("1 year 6 months", 545)],
)
def test_weeks_months_and_years(typed, days):
    assert parse_duration_with_unit(typed) == days * DAY


@pytest.mark.parametrize("typed", ["3M", "3 M", "1y3m", "3M 2d"])
def test_an_m_that_could_be_months_is_refused(typed):
    with pytest.raises(ValueError, match="write 3min or 3mo"):
        parse_duration(typed)


@pytest.mark.parametrize("typed", [7, "7", " 7 ", 0.5])
def test_a_duration_that_deletes_needs_a_unit(typed):
    with pytest.raises(ValueError, match=f"write {str(typed).strip()}s to keep it as seconds"):
        parse_duration_with_unit(typed)
    assert parse_duration_with_unit(0) == 0
