"""Units, dates, totals, codes and slips: each is read rightly, or named."""

import math
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

from floa_app.data.loading import load_data
from floa_app.settings.model import validate
from floa_app.settings.reading import read_arguments
from floa_app.support.errors import InputError

COUNT = 40
AGES = [20 + 7 * k % 31 for k in range(COUNT)]


@pytest.fixture
def read(tmp_path):
    def load(columns, extra="", **settings):
        frame = pd.DataFrame({"age": AGES, "label": ["no", "yes"] * (COUNT // 2)} | columns)
        path = tmp_path / "t.csv"
        path.write_text(frame.to_csv(index=False) + extra)
        given = {"dataset": str(path), "test_dataset": str(path), "model": "mlp", **settings}
        return load_data(validate({k.replace("_", "-"): v for k, v in given.items()}))

    return load


def feature(data, name):
    return next(own for own in data.preprocessing["features"] if own["name"] == name)


def cycled(*values):
    return list(np.resize(np.array(values, object), COUNT))


@pytest.mark.parametrize(
    "cells",
    [
        ("1.5 kg", "2000 kg"),
        ("1,5kg", "2.000 KG"),
        ("$1.50", "$2,000"),
        ("1.5 %", "2000%"),
        ("1.5 year", "2000 years"),
        ("1.5 m²", "2 000 m2"),
    ],
)
def test_a_number_with_a_unit_is_that_number(read, cells):
    data = read({"x": cycled(*cells), "y": cycled("1,5", "2,5")})
    assert (feature(data, "x")["mean"], feature(data, "x")["std"]) == (1000.75, 999.25)
    assert not data.warnings


@pytest.mark.parametrize("other", ["5 lb", "heavy"])
def test_mixed_units_are_categories_only_if_they_are_few(read, other):
    doses = ["5 kg", "6 kg", "7 kg", other]
    assert set(feature(read({"x": cycled(*doses)}), "x")["categories"]) == set(doses)
    with pytest.raises(InputError, match="is not a number of 'kg'"):
        read({"x": [*(f"{k} kg" for k in range(COUNT - 1)), other]})


def test_a_price_is_a_regressions_target(read):
    data = read({"label": cycled("$100", "$300")})
    assert (data.classes, data.preprocessing["targets"][0]["mean"]) == ((), 200)


DAYS = [date(2023, 12, 3) + timedelta(11 * k) for k in range(COUNT)]
FORMS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%a, %B %d, %Y"]


@pytest.mark.parametrize("form", [*FORMS, "%Y-%m-%dT02:00:00+02:00", "%m/%d/%Y 12:00 AM"])
def test_a_date_gives_its_day_its_weekday_and_its_season(read, form):
    days = np.array([(own - date(1970, 1, 1)).days for own in DAYS])
    turns = [2 * math.pi * days / period for period in (7, 365.2425)]
    expected = [(days - days.mean()) / days.std(), *(f(t) for t in turns for f in (np.sin, np.cos))]
    data = read({"day": [own.strftime(form) for own in DAYS]})
    assert_close(data.train.inputs[:, 1:], np.column_stack(expected))


def test_a_workbooks_times_give_the_time_of_day_and_a_gap_gives_zeros(tmp_path):
    times = [datetime(2024, 1, 1, 6), datetime(2024, 1, 1, 18), None]
    pd.DataFrame({"at": times, "label": ["a", "b", "a"]}).to_excel(path := tmp_path / "t.xlsx")
    data = load_data(validate({"dataset": str(path), "test-dataset": str(path)}))
    assert_close(data.train.inputs, [[-1, 1], [1, -1], [0, 0]])  # the cosine is always 0


def test_dates_that_could_be_read_two_ways_need_the_setting(read):
    column = {"day": cycled("01/02/1970", "03/02/1970")}
    with pytest.raises(InputError, match="set date-order"):
        read(column)
    assert feature(read(column, date_order="day-first"), "day")["mean"] == 32
    assert feature(read(column, date_order="month-first"), "day")["mean"] == (1 + 60) / 2


@pytest.mark.parametrize(
    "row", ["{total},Total,80", "{total},,80", "Grand total:,,80", "{mean:.1f},Average,2"]
)
def test_a_row_of_totals_is_no_example(read, row):
    data = read({"x": cycled(1, 3)}, row.format(total=sum(AGES), mean=np.mean(AGES)))
    assert (len(data.train.targets), data.classes) == (COUNT, ("no", "yes"))
    assert feature(data, "age")["mean"] == pytest.approx(np.mean(AGES))
    assert f"row {COUNT + 2}" in data.warnings[0]


def test_subtotals_go_and_a_category_called_total_stays(read):
    data = read({}, f"{sum(AGES)},Subtotal\n5,no\n6,yes\n11,Subtotal\n")
    assert len(data.train.targets) == COUNT + 2
    data = read({"loss": cycled("partial", "none", "total")})
    assert (len(data.train.targets), data.warnings) == (COUNT, ())


def test_a_lone_label_is_named_with_the_class_that_it_resembles(read):
    (warning,) = read({"label": cycled("<=50K", ">50K")}, "30,>50 K\n").warnings
    assert f"row {COUNT + 2}, column 'label': '>50 K' resembles '>50K'" in warning
    assert not read({"label": cycled("grade 1", "grade 2")}).warnings


@pytest.mark.parametrize("codes", [("1.1", "1.10"), ("01", "1"), ("9" * 17 + "1", "9" * 17 + "2")])
def test_codes_that_are_equal_as_numbers_stay_apart(read, codes):
    data = read({"label": cycled(*codes)}, objective="classification")
    assert [data.classes[k] for k in data.train.targets[:2]] == list(codes)


def test_whole_numbers_with_a_point_are_the_same_class(read):
    assert read({"label": cycled("1", "1.0", "2")}).classes == ("1", "2")
    with pytest.raises(InputError, match=r"both 1\.1 and 1\.10; set objective=classification"):
        read({"label": cycled("1.1", "1.10")})


def test_na_can_be_a_class(read):
    column = {"label": cycled("EU", "NA")}
    with pytest.raises(InputError, match=r"row 3.*'NA' is no label.*not-missing=NA"):
        read(column)
    assert read(column, not_missing="NA").classes == ("eu", "na")


def test_a_header_may_hold_a_line_break_or_years(read):
    assert feature(read({"hours\n(per week)": cycled(1, 3)}), "hours (per week)")["mean"] == 2
    with pytest.raises(InputError, match=r"column 'x': 'oops'") as failure:
        read({"a\nb": cycled(1), "x": cycled(1, 1, "oops")})
    assert "row 5" in str(failure.value)


def test_without_a_label_a_header_of_years_is_listed(tmp_path):
    (path := tmp_path / "t.csv").write_text("2021,2022,state\n1,2,ok\n3,4,bad\n")
    with pytest.raises(InputError, match=r"set label.*2021, 2022, state"):
        load_data(validate({"dataset": str(path)}))


@pytest.mark.parametrize(
    "typed",
    ["name, first,id", '"name, first",id', '"name, first","id"', '["id", "Name, first"]'],
)
def test_a_setting_can_name_a_column_with_a_comma(read, typed):
    ignored = read_arguments([f"ignore-columns={typed}"]).data.ignore_columns
    data = read({"name, first": cycled("a"), "id": cycled(1)}, ignore_columns=ignored)
    assert [own["name"] for own in data.preprocessing["features"]] == ["age"]
    assert read({"ill, now": cycled("a", "b")}, label="ill, now").classes == ("a", "b")


def test_a_toml_list_does_wherever_commas_do(tmp_path):
    (path := tmp_path / "s.toml").write_text(
        'label = ["a", "b"]\nignore-columns = []\ninclude = ["x.py"]\nattack-sites = [1, 2]\n'
        'strategy-options = ["f=1", "m=2"]\nunreliable-probability = [0.1, 0.4]\n'
    )
    typed = "label=a,b|include=x.py|attack-sites=1,2|strategy-options=f=1 m=2"
    wanted = read_arguments([*typed.split("|"), "unreliable-probability=0.1,0.4"])
    assert read_arguments([str(path)]).as_config() == wanted.as_config()
