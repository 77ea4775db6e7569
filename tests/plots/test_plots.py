import io
import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.dates import date2num
from matplotlib.figure import Figure
from matplotlib.image import imread

from dpr.plots import (
    VolatilityPanel,
    experts_figure,
    figure_saver,
    forecast_figure,
    routing_figure,
    training_figure,
    volatility_figure,
)
from dpr.plots.canvas import COLUMNS, draw_line, positions, set_time_axis, style_line_axes
from dpr.plots.labels import set_label

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
FORMULA = r"_cost in $ \per $1,000"  # would not parse as one


def drawn(figure):
    figure.set_layout_engine("none")  # it is most of the time
    figure.savefig(io.BytesIO(), format="raw", dpi=40)
    return figure


def wave(rows, start="2024-01-01", freq="h", **options):
    return pd.Series(np.sin(np.arange(rows) / 4), pd.date_range(start, periods=rows, freq=freq, **options))


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_each_channel_is_drawn_at_its_own_times():
    dated, counted = wave(500, tz="Asia/Tokyo"), wave(60).reset_index(drop=True)
    history = {FORMULA: dated[:-24], 7: counted[:-1]}
    forecast = {FORMULA: dated[-24:], 7: counted[-1:]}
    lower, upper = ({name: series + shift for name, series in forecast.items()} for shift in (-1, 2))
    figure = drawn(forecast_figure(history, forecast, lower, upper, level=80, title=FORMULA))
    first, second = figure.axes
    assert [axes.get_title("left") for axes in figure.axes] == [FORMULA, "7"]
    assert texts(figure.legends[0].texts) == ["observed", "forecast", "80% interval"]
    np.testing.assert_array_equal(first.lines[0].get_ydata(), dated[-120:-24])
    np.testing.assert_allclose(
        first.lines[1].get_xdata(), date2num(dated.index[-24:].to_pydatetime()), rtol=1e-14
    )
    band = first.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (lower[FORMULA].min(), upper[FORMULA].max())
    # One step is neither a line nor an area.
    assert second.lines[1].get_marker() == "o"
    assert second.collections[0].get_segments()[0].tolist() == [[59, lower[7][59]], [59, upper[7][59]]]


def test_only_the_channels_shown_are_looked_at():
    series = wave(30)
    forecast = dict.fromkeys(range(5000)) | {0: series[20:], 1: series[20:]}
    figure = forecast_figure({0: series[:20], 1: series[:20]}, forecast, panels=2)
    assert len(figure.axes) == 2
    assert figure.legends[0].get_title().get_text() == "4,998 of 5,000 channels not shown"


def test_a_long_line_keeps_its_spikes_gaps_and_lone_values():
    values = np.random.default_rng(0).normal(size=500_000)
    values[100_000:200_000] = np.nan
    values[[123, 150_000, 499_999]] = 50, 7, -60
    axes = Figure().subplots()
    draw_line(axes, pd.Series(values))
    x, y = axes.lines[0].get_data()
    assert len(x) <= 2 * COLUMNS
    np.testing.assert_array_equal(y, values[x.astype(int)])
    assert {123, 499_999} <= set(x)
    assert x[axes.lines[0].get_markevery()].tolist() == [150_000]


@pytest.mark.parametrize(
    ("offset", "scale"), [(0, 1e-9), (0, 1e12), (1e12, 1), (1e9, 1e-3), (1, 1e-8), (0, 0.3)]
)
def test_ticks_show_their_whole_value(offset, scale):
    axes = style_line_axes(Figure().subplots())
    draw_line(axes, offset + scale * wave(50))
    labels = [text.replace(",", "").replace("\N{MINUS SIGN}", "-") for text in texts(axes.get_yticklabels())]
    assert len(set(labels)) == len(labels) >= 3
    np.testing.assert_allclose(np.array(labels, float), axes.get_yticks(), rtol=0, atol=scale / 1000)


def test_dates_do_not_collide():
    figure = Figure(figsize=(5.2, 2))  # its axes are as narrow as a panel gets
    renderer, axes = FigureCanvasAgg(figure).get_renderer(), figure.subplots()
    style_line_axes(axes)
    for days in np.geomspace(1e-5, 1e5, 90):
        times = pd.DatetimeIndex(np.datetime64("2024-01-27", "us") + np.array([0, days * 86_400e6], "m8[us]"))
        set_time_axis(axes, times)
        axes.set_xlim(positions(times))
        boxes = [label.get_window_extent(renderer) for label in axes.get_xticklabels()]
        gaps = np.diff(axes.get_xticks())
        assert gaps.max() < 2 * gaps.min(), days
        assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes)), days


def test_times_are_labelled_in_their_zone_and_never_turn_back():
    times = wave(8, "2024-10-27", tz="Europe/Berlin").index  # has 02:00 twice
    np.testing.assert_allclose(np.diff(positions(times)), 1 / 24)
    axes = Figure().subplots()
    set_time_axis(axes, times)
    assert axes.xaxis.get_major_formatter().format_ticks(positions(times))[1:4] == ["01:00", "02:00", "02:00"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (FORMULA, FORMULA),
        ("a\x1b[2J\nb", r"a\x1b[2J\nb"),
        ("Жук é", "Жук é"),
        ("x" * 10**6 + "1", "x" * 15 + "…" + "x" * 13 + "1"),
    ],
    ids=["formula", "control", "cyrillic", "long"],
)
def test_names_stay_text(name, shown):
    figure = Figure()
    set_label(figure.text(0, 0, ""), name, room=30)
    assert texts(drawn(figure).texts) == [shown]


def test_a_letter_takes_a_font_that_has_it_or_is_spelled_out():
    figure = Figure()
    set_label(figure.text(0, 0, ""), "温度", room=30)
    set_label(
        figure.text(0, 0, ""), "\N{CIRCLED LATIN CAPITAL LETTER A}", room=30
    )  # matplotlib's STIX has it
    chinese, circled = drawn(figure).texts  # a missing glyph would warn
    assert chinese.get_text() in ("温度", r"\u6e29\u5ea6")
    assert circled.get_text() == "\N{CIRCLED LATIN CAPITAL LETTER A}"


@pytest.mark.parametrize(("count", "best"), [(1, 1), (1000, 400)])
def test_training_curves_mark_the_epoch_kept(count, best):
    epochs = [
        {"train_mae": 1 / n, "validation_mae": 2 / n, "validation_mse": 3 / n} for n in range(1, count + 1)
    ]
    mae, mse = drawn(training_figure(epochs, best)).axes
    assert [line.get_ydata()[0] for line in (*mae.lines, *mse.lines)] == [1, 2, 2 / best, 3, 3 / best]
    assert mae.lines[-1].get_xdata() == [best]
    assert all(tick == round(tick) for tick in mae.get_xticks())


def test_routing_weights_lie_under_their_times():
    series = wave(64).reset_index(drop=True)
    weights = pd.DataFrame(np.random.default_rng(0).dirichlet(np.ones(3), 8), index=range(4, 64, 8))
    above, below, _ = drawn(routing_figure(series, weights)).axes
    np.testing.assert_array_equal(below.collections[0].get_array(), weights.T)
    np.testing.assert_array_equal(below.collections[0].get_coordinates()[0, :, 0], range(0, 65, 8))
    assert above.get_xlim() == below.get_xlim()


def test_routing_over_many_times_is_averaged():
    series = wave(4 * COLUMNS)
    weights = pd.DataFrame(np.tile(np.eye(2)[[0, 1, 1, 1]], (COLUMNS, 1)), series.index)
    means = routing_figure(series, weights).axes[1].collections[0].get_array()
    np.testing.assert_array_equal(means, np.tile([[0.25], [0.75]], COLUMNS))


def test_few_channels_are_named_beside_their_experts():
    weights = pd.DataFrame([[0, 1], [0.75, 0.25]], index=[FORMULA, "b\n"])
    axes = drawn(experts_figure(weights)).axes[0]
    assert texts(axes.get_yticklabels()) == [FORMULA, r"b\n"]
    assert texts(axes.texts) == ["1.00", "0.75", "0.25"]
    np.testing.assert_array_equal(axes.images[0].get_array(), weights)


def test_many_channels_are_grouped_by_their_mixture():
    mixtures = np.array([[0.6, 0.4, 0], [0.6, 0, 0.4], [0, 0, 1]])
    kinds = np.repeat([0, 1, 2], [1000, 1000, 3000])
    axes = experts_figure(pd.DataFrame(mixtures[np.random.default_rng(0).permutation(kinds)])).axes[0]
    pixels = axes.images[0].get_array()
    np.testing.assert_array_equal(pixels[:, :: pixels.shape[1] // 3], mixtures[kinds])
    assert texts(axes.get_yticklabels()) == ["expert 1: 2,000", "expert 3: 3,000"]


def test_the_deviation_has_its_own_axis_from_zero():
    series = wave(100)
    left, right = drawn(volatility_figure([VolatilityPanel(FORMULA, FORMULA, series, series + 5)])).axes
    np.testing.assert_array_equal(right.lines[0].get_ydata(), left.lines[0].get_ydata() + 5)
    assert right.get_ylim()[0] == 0


def test_what_cannot_be_drawn_is_refused():
    frame = wave(10).to_frame()
    words = frame.set_axis(list("abcdefghij"))
    for draw, message in [
        (lambda: forecast_figure(frame, frame[:0]), "forecast is empty"),
        (lambda: forecast_figure(frame, frame, lower=frame), "both lower and upper"),
        (lambda: forecast_figure(words, words), "should hold times or numbers"),
        (lambda: training_figure([], 1), "there are 0 epochs"),
        (lambda: routing_figure(frame[0], frame[:0]), "empty"),
        (lambda: experts_figure(frame[:0]), "no weights"),
        (lambda: volatility_figure([]), "no series"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()


def test_a_bad_path_is_refused_before_there_is_a_figure(tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    (tmp_path / "link.png").symlink_to(tmp_path / "absent")
    for name, message in [
        ("plot.csv", "should end in one of .png"),
        ("plot", "should end in"),
        (".", "is a folder"),
        ("mine.png", "exists"),
        ("link.png", "exists"),
        ("mine.png/plot.png", "cannot write the plot"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            figure_saver(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.png", "mine.png"]


def test_nothing_is_overwritten_unasked(tmp_path):
    path, figure = tmp_path / "new" / "plot.PNG", Figure(figsize=(1, 1), dpi=10)
    first, second = figure_saver(path), figure_saver(path)
    assert not path.parent.exists()
    first(figure)
    with pytest.raises(FileExistsError):
        second(figure)  # the file came while the work ran
    figure_saver(path, overwrite=True)(Figure(figsize=(2, 1), dpi=10))
    assert imread(path).shape[:2] == (10, 20)
