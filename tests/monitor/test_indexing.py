import gemmi
import numpy as np
import pytest

from hitfinder.config.run import MonitorSettings
from hitfinder.monitor.completeness import (
    ReflectionCounter,
    ResolutionShell,
    estimate_completeness,
    estimate_required_growth,
)
from hitfinder.monitor.crystfel_stream import Crystal, read_stream
from hitfinder.monitor.frame_lookup import FrameLookup
from hitfinder.monitor.indexing import IndexingMonitor
from hitfinder.monitor.symmetry import find_space_group
from tests.monitor.stream_text import HEADER, format_chunk, format_crystal

MEASURED = [(1, 0, 0), (0, -1, 0), (-1, 0, 0), (1, 1, 0), (1, -1, 0), (0, 0, 2), (3, 0, 0)]


def create_monitor(directory, *chunks, **settings):
    (directory / "hits.stream").write_text(HEADER + "".join(chunks))
    monitor = IndexingMonitor(
        directory / "hits.stream",
        FrameLookup(directory / "frames.csv"),
        MonitorSettings(**settings),
    )
    monitor.read_new_chunks()
    return monitor


def get_reflection_counts(monitor):
    """Return the numbers of possible reflections, measured reflections and measurements."""
    shells = monitor.build_plot_data([0, 0, 0], None)["completeness"]["shells"]
    return tuple(np.sum([shell[1:] for shell in shells], 0))


def write_log(directory, verdicts):
    rows = [f"{n},{verdict},frames_1.cxi,{n}\n" for n, verdict in enumerate(verdicts)]
    (directory / "frames.csv").write_text("index,verdict,file,slot\n" + "".join(rows))


# To 4.9 Å, a 10 Å cube has 6 reflections like 100, 12 like 110, 8 like 111 and 6 like 200.
# 300 lies beyond, so six of the measurements count.
@pytest.mark.parametrize(
    ("symmetry", "possible", "measured"),
    [
        ("-1", 16, 5),  # half of 32; measured: 100, 010, 110, 1-10, 002
        ("mmm", 10, 4),  # 3 + 3 + 1 + 3; 110 and 1-10 are now one
        ("422", 7, 3),  # 2 + 2 + 1 + 2; and so are 100 and 010
        ("m-3m", 4, 3),  # all but 111
        (None, 4, 3),
    ],
)
def test_completeness_equals_a_manual_count(tmp_path, symmetry, possible, measured):
    chunks = (
        format_chunk("a", 0, format_crystal(MEASURED[:3])),
        format_chunk("a", 1, format_crystal(MEASURED[3:])),
    )
    assert get_reflection_counts(create_monitor(tmp_path, *chunks, symmetry=symmetry)) == (
        possible,
        measured,
        6,
    )


@pytest.mark.parametrize(
    ("symmetry", "centering", "expected"),
    [
        ("P212121", "P", (7, 2, 3)),  # screw axes remove 100, 010 and 001 from the ten of mmm
        (None, "I", (2, 2, 3)),  # centring leaves only 110 and 200
    ],
)
def test_systematic_absences_are_excluded(tmp_path, symmetry, centering, expected):
    chunk = format_chunk("a", 0, format_crystal(MEASURED, centering=centering))
    assert get_reflection_counts(create_monitor(tmp_path, chunk, symmetry=symmetry)) == expected


@pytest.mark.parametrize(
    "name", ["P 1 21 1", "C 2 2 21", "P 31 2 1", "P 31 1 2", "R 3", "P 65 2 2"]
)
def test_equivalents_are_those_of_gemmi(name):
    group = gemmi.SpaceGroup(name)
    cell = gemmi.UnitCell(30, 30, 40, 90, 90, 120 if group.number > 142 else 90)
    indices = np.random.default_rng(0).integers(-5, 6, (300, 3)).astype(np.int16)
    counter = ReflectionCounter(group)
    counter.add_reflections(indices)
    asu, operations = gemmi.ReciprocalAsu(group), group.operations()
    unique = {tuple(asu.to_asu(hkl, operations)[0]) for hkl in indices.tolist()}
    possible = set(map(tuple, gemmi.make_miller_array(cell, group, 2.01).tolist()))
    shells = counter.compute_shells(cell, 2.01)
    assert sum(shell.measured_count for shell in shells) == len(unique & possible)


@pytest.mark.parametrize(
    ("name", "lattice", "expected"),
    [
        (None, ("monoclinic", "C", "b"), "C 1 2/m 1"),
        ("2/m_uac", ("monoclinic", "P", "b"), "P 1 1 2/m"),
        (None, ("hexagonal", "H", "c"), "R -3 m:H"),
        (None, ("rhombohedral", "R", "*"), "R -3 m:R"),
        ("R3", ("rhombohedral", "R", "*"), "R 3:R"),
        ("-3m1_H", ("hexagonal", "P", "c"), "P -3 m 1"),
        ("321_H", ("hexagonal", "H", "c"), "R 3 2:H"),
        ("6", ("hexagonal", "P", "c"), "P 6"),
        ("23", ("cubic", "F", "*"), "F 2 3"),
        ("p43212", ("tetragonal", "P", "c"), "P 43 21 2"),
    ],
)
def test_symmetry_names_resolve_to_space_groups(name, lattice, expected):
    assert find_space_group(name, Crystal((), *lattice, 2.0, b"")).xhm() == expected


@pytest.mark.parametrize(
    ("settings", "message_part"),
    [
        ({"symmetry": "4/mmmm"}, "is not a symmetry"),
        ({"symmetry": "P6"}, "cannot have the symmetry"),
        ({"resolution_a": 50}, "no reflection"),
    ],
)
def test_invalid_settings_are_reported(tmp_path, settings, message_part):
    plots = create_monitor(
        tmp_path, format_chunk("a", 0, format_crystal(MEASURED)), **settings
    ).build_plot_data([1, 0, 0], None)
    assert message_part in plots["error"]
    assert plots["completeness"] is None


def test_crystals_of_another_cell_are_not_merged(tmp_path):
    misindexed = [
        format_crystal([(1, 1, 1)], cell=(20 + 3 * n,) * 3 + (90,) * 3) for n in range(20)
    ]
    crystals = [*misindexed, *[format_crystal(MEASURED)] * 3]
    monitor = create_monitor(
        tmp_path, *(format_chunk("a", n, crystal) for n, crystal in enumerate(crystals))
    )
    plots = monitor.build_plot_data([0, 0, 0], None)
    assert (plots["crystals"], plots["completeness"]["crystals"]) == (23, 3)
    assert get_reflection_counts(monitor) == (4, 3, 18)


@pytest.mark.parametrize("multiplicity", [1, 10])
@pytest.mark.parametrize("gamma_shape", [1e3, 3])
def test_the_forecast_matches_a_simulation(gamma_shape, multiplicity):
    rng = np.random.default_rng(0)
    rates = rng.gamma(gamma_shape, 0.7 / gamma_shape, 100_000)
    initial_counts = rng.poisson(rates)
    growth = estimate_required_growth(
        [ResolutionShell(2, np.bincount(initial_counts))], 0.95, multiplicity
    )
    final_counts = initial_counts + rng.poisson(rates * (growth - 1))
    assert estimate_completeness(
        [ResolutionShell(2, np.bincount(final_counts))], multiplicity
    ) == pytest.approx(0.95, abs=0.01)


def test_a_shell_that_is_never_measured_puts_the_target_out_of_reach():
    assert (
        estimate_required_growth(
            [ResolutionShell(3, np.array([1, 99])), ResolutionShell(2, np.array([100]))], 0.9, 1
        )
        is None
    )


def test_chunks_are_counted_by_the_verdict_of_their_frame(tmp_path):
    write_log(tmp_path, ["hit", "hit", "maybe", "miss"])
    crystal = format_crystal(MEASURED)
    frames = [(crystal, crystal), (), (crystal,), ()]
    chunks = [format_chunk("/moved/frames_1.cxi", i, *frame) for i, frame in enumerate(frames)]
    monitor = create_monitor(tmp_path, *chunks, format_chunk("other.cxi", 0))
    plots = monitor.build_plot_data([2, 1, 200], 10)
    assert plots["rates"] == {
        "hit": [2, 1, 2],
        "maybe": [1, 1, 1],
        "miss": [1, 0, 0],
        "other": [1, 0, 0],
    }


@pytest.mark.parametrize(
    ("settings", "hit_count", "expected"),
    [
        ({"completeness": 0.24}, 1, "24% is reached"),
        # With one of three measured once, 2/3 * exp(-n/3) stay unmeasured: 1% at n = 12.6.
        ({"resolution_a": 9, "symmetry": "-1"}, 1, "13 more crystals: 1,300 more frames, or 2 min"),
        ({"resolution_a": 9, "symmetry": "-1"}, 14, "wait for the indexer"),
    ],
)
def test_the_outlook_follows_from_the_yield_and_the_rate(tmp_path, settings, hit_count, expected):
    write_log(tmp_path, ["hit"])
    chunk = format_chunk("frames_1.cxi", 0, format_crystal(MEASURED[:1]))
    monitor = create_monitor(tmp_path, chunk, **settings)
    assert expected in monitor.build_plot_data([hit_count, 0, 99], 10)["outlook"]


def test_a_rewritten_stream_is_read_from_the_start(tmp_path):
    monitor = create_monitor(tmp_path, format_chunk("a", 0, format_crystal(MEASURED)))
    (tmp_path / "hits.stream").write_text(HEADER + format_chunk("b", 0) * 9)
    assert monitor.read_new_chunks()
    plots = monitor.build_plot_data([0, 0, 0], None)
    assert (plots["rates"]["other"], plots["crystals"]) == ([9, 0, 0], 0)


def test_a_real_stream(test_data, tmp_path):
    monitor = IndexingMonitor(
        test_data / "files/test.stream", FrameLookup(tmp_path / "frames.csv"), MonitorSettings()
    )
    monitor.read_new_chunks()
    completeness = monitor.build_plot_data([0, 0, 0], None)["completeness"]
    assert completeness["symmetry"] == "C m m m"
    assert completeness["cell"] == pytest.approx((61.4, 122.6, 168, 90, 90, 90), rel=0.01)


def test_half_of_a_real_stream_predicts_its_completeness(test_data):
    crystals = [
        crystal
        for chunk in read_stream(test_data / "files/test.stream")
        for crystal in chunk.crystals
    ]
    counter, cell = (
        ReflectionCounter(gemmi.SpaceGroup("C2221")),
        gemmi.UnitCell(61.4, 122.6, 168, 90, 90, 90),
    )
    for crystal in crystals[::2]:
        counter.add_reflections(crystal.parse_miller_indices())
    forecast = estimate_completeness(counter.compute_shells(cell, 4.5), 1, growth_factor=2)
    for crystal in crystals[1::2]:
        counter.add_reflections(crystal.parse_miller_indices())
    assert estimate_completeness(counter.compute_shells(cell, 4.5), 1) == pytest.approx(
        forecast, abs=0.05
    )
