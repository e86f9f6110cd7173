"""Test helpers: an in-process command runner, which imports torch only once, and small runs."""

import sys
from dataclasses import replace

import pytest

from hitfinder.cli import main
from hitfinder.learn.simulate import Simulator, build_standard_experiment


@pytest.fixture
def hitfinder(monkeypatch, capsys):
    """Return a function that runs a command, checks its exit `code` and returns its output."""

    def run_command(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["hitfinder", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        output = out if "--json" in arguments else out + err
        assert (exit_info.value.code or 0) == code, out + err
        return output

    return run_command


def create_small_simulator(seed=0, megapixels=0.1, crystal_share=0.5, **artefacts):
    """Return a simulator of small frames whose crystals are clear hits."""
    experiment = build_standard_experiment(megapixels, crystal_share=crystal_share)
    sample = replace(experiment.sample, spots=(40, 80), cell=(30, 30, 38, 90, 90, 90))
    artefacts = replace(experiment.artefacts, **artefacts)
    return Simulator(replace(experiment, sample=sample, artefacts=artefacts), seed)


def build_stream_text(file, indexed):
    """Return a CrystFEL stream for `file`. `indexed` is True for each event with a crystal."""
    crystal = (
        "--- Begin crystal\nCell parameters 7.9 7.9 3.8 nm, 90.0 90.0 90.0 deg\n--- End crystal\n"
    )
    chunks = (
        f"----- Begin chunk -----\nImage filename: {file}\nEvent: {event}\n"
        f"{crystal * has_crystal}----- End chunk -----\n"
        for event, has_crystal in indexed.items()
    )
    return "CrystFEL stream format 2.3\n" + "".join(chunks)
