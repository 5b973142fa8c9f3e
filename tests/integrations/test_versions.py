"""Which releases of an engine are taken, with a small package in the engine's place."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from benchmarks.rigs.stock import ENVIRONMENTS, ROOT, program
from spectre.errors import SetupError
from spectre.integrations import sglang, versions, vllm

ENGINE = """
import dataclasses

print("Engines log to standard output")

@dataclasses.dataclass
class Output:
    tokens: list

class Base:
    def __init__(self):
        self.running = []
        print(self.only_read)

class Scheduler(Base):
    def schedule(self, budget, **more): ...
"""
PRESENT = {
    "double.core.Output.tokens": (),
    "double.core.Scheduler.running": (),
    "double.core.Scheduler.schedule": ("budget",),
}


@pytest.fixture
def install(monkeypatch, tmp_path):
    (package := tmp_path / "double").mkdir()
    (package / "core.py").write_text(ENGINE)
    (package / "kernels.py").write_text("import no_such_library")
    (package / "crash.py").write_text("raise RuntimeError('no driver')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(versions.CHECKED_VARIABLE, "")

    def install(release, interfaces):
        monkeypatch.setattr(metadata, "version", lambda _: release)
        monkeypatch.setattr(versions, "interfaces_of", lambda _: interfaces)

    return install


@pytest.mark.parametrize("release", ["0.35.0", "0.35.2+cpu", "0.35rc1"])
def test_the_tested_release_is_taken_with_no_check(install, release, caplog):
    install(release, {"double.absent": ()})
    versions.check_version("vllm")
    assert not caplog.text


@pytest.mark.parametrize("release", ["0.34.9", "0.4.0", "0.1.dev7+g1234"])
@pytest.mark.parametrize("check", [versions.check_version, versions.check_installed])
def test_an_older_release_is_refused(install, check, release):
    install(release, PRESENT)
    with pytest.raises(SetupError) as caught:
        check("vllm")
    assert f"needs vllm 0.35 or newer, and this is {release}" in str(caught.value)


@pytest.mark.parametrize("release", ["0.36.0", "0.350.0", "1.0.0rc1"])
def test_a_newer_release_with_every_interface_gets_one_warning(install, release, caplog):
    install(release, PRESENT)
    versions.check_version("vllm")
    versions.check_version("vllm")
    assert caplog.text.count(f"tested with vllm 0.35, and this is {release}") == 1
    assert "double" not in sys.modules


def test_a_newer_release_is_refused_with_all_that_it_lacks(install):
    absent = {
        "double.gone.Worker": (),
        "double.core.Gone.run": (),
        "double.core.Scheduler.only_read": (),
        "double.core.Scheduler.schedule": ("budget", "drafts"),
        "double.kernels.run": (),
    }
    install("0.36.0", PRESENT | absent)
    with pytest.raises(SetupError) as caught:
        versions.check_version("vllm")
    assert str(caught.value) == (
        "vllm 0.36.0 lacks what Spectre's plugin uses: "
        "the parameter drafts of double.core.Scheduler.schedule; double.gone.Worker; "
        "double.core.Gone.run; double.core.Scheduler.only_read; "
        "double.kernels.run (No module named 'no_such_library'). "
        "Upgrade Spectre, or run `pip install 'vllm==0.35.*'`"
    )
    assert not os.environ[versions.CHECKED_VARIABLE]


def test_an_engine_that_fails_as_it_is_imported_is_refused_with_its_error(install):
    install("0.36.0", {"double.crash.run": ()})
    with pytest.raises(SetupError, match="RuntimeError: no driver"):
        versions.check_version("vllm")


def test_the_launcher_leaves_a_newer_releases_interfaces_to_the_plugin(install):
    install("0.36.0", {"double.absent": ()})
    assert versions.check_installed("vllm") == "0.36.0"


def test_vllm_is_checked_only_if_spectre_was_asked_for(install, monkeypatch):
    install("0.36.0", {"double.absent": ()})
    vllm.register()
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "--scheduler-cls", vllm.SCHEDULER])
    with pytest.raises(SetupError, match=r"lacks .* double\.absent"):
        vllm.register()


def test_sglang_is_checked_only_if_spectre_was_asked_for(install, monkeypatch):
    install("2.0.0", {"double.absent": ()})
    sglang.register()
    monkeypatch.setenv(sglang.OPTIONS_VARIABLE, "{}")
    with pytest.raises(SystemExit, match=r"sglang 2\.0\.0 lacks .* double\.absent"):
        sglang.register()


@pytest.mark.engines
@pytest.mark.parametrize("engine", versions.TESTED)
def test_the_tested_release_has_every_interface_in_its_table(engine):
    script = f"""if True:
        from spectre.integrations.interfaces import lacking
        from spectre.integrations.versions import interfaces_of
        print(*lacking(interfaces_of("{engine}") | {{"{engine}.absent": ()}}, {{}}), sep="\\n")"""
    environment = os.environ | ENVIRONMENTS[engine]
    command = [program(engine, "python"), "-c", script]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{engine}.absent"], done.stderr
