"""Everything runs on a device that refuses mixed devices and float64, and agrees with the CPU."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
from forking import context

from scit import devices
from scit.addition.protocol import load_protocol
from scit.addition.substitution import load_substitution
from scit.cli import main


@contextmanager
def least_study():
    """The second study with every stage and both architectures, but few networks and updates."""
    protocol, settings = load_protocol(), replace(load_substitution(), steps=2)
    cast = {settings.recipient, *settings.donors.values(), *protocol.extras}
    smaller = {
        "roles": {name: role for name, role in protocol.roles.items() if name in cast},
        "conditions": {name: pair for name, pair in protocol.conditions.items() if {*pair} <= cast},
        "thresholds": protocol.thresholds[:2],
        "epochs": 2,
    }
    with (
        patch.object(devices, "MINIATURE", devices.MINIATURE | smaller),
        patch("scit.addition.cell.load_substitution", return_value=settings),
    ):
        yield


def on_the_pretend_device(job):
    import pretend_device  # noqa: F401

    with least_study():
        return devices.check_device("pretend", [job])


def refusals():
    import pretend_device  # noqa: F401
    import torch

    there, here = torch.ones(2, device="pretend"), torch.ones(2)
    for mistake in (there.double, there.numpy, lambda: there + here, lambda: here[there.long()]):
        with pytest.raises((TypeError, RuntimeError)):
            mistake()
    return (there + 1).cpu().tolist()


def apart(function, *arguments):
    """A backend cannot be unregistered, so it gets a process of its own."""
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def test_the_pretend_device_refuses_what_real_ones_do():
    assert apart(refusals) == [2, 2]


@pytest.mark.parametrize("job", devices.JOBS)
def test_a_job_gives_the_cpus_numbers(job):
    table = apart(on_the_pretend_device, job)
    assert table["passed"].all(), table.to_dict("records")


def test_the_command_reports_a_difference_and_an_error(monkeypatch, capsys):
    results = iter([[1.0], [1.5], [1.0]])
    job = (lambda device: next(results), 0.1)
    monkeypatch.setattr(devices, "JOBS", {"drifts": job, "breaks": job})
    assert main(["check-device", "cpu"]) == 1
    _, drifts, breaks = capsys.readouterr().out.splitlines()
    assert "5.0e-01" in drifts and "False" in drifts and "StopIteration" in breaks
