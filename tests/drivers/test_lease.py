"""Drivers on several hosts with one output directory, on a shared disk and on remote storage."""

import contextlib
import shutil
import threading
import time

import pytest

from mrkmeans.drivers import lease
from mrkmeans.drivers.output_directory import OutputDirectory
from mrkmeans.errors import BusyError
from mrkmeans.storage.local import LocalStorage


class RemoteStorage(LocalStorage):
    is_local = False

    def put_files(self, files, directory):
        super().put_files({name: shutil.copy(path, f"{path}.copy") for name, path in files.items()}, directory)


class UnsharedLock:
    def __init__(self, *_, **__):
        self.acquire = self.release = lambda: None


@pytest.fixture(params=[LocalStorage, RemoteStorage])
def create_output_directory(request, tmp_path, monkeypatch):
    """A factory for the output directory as seen from `hostname`. File locks are not shared between hosts."""
    monkeypatch.setattr("filelock.FileLock", UnsharedLock)

    def create_output_directory(hostname):
        monkeypatch.setattr("socket.gethostname", lambda: hostname)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / hostname))
        return OutputDirectory(str(tmp_path / "out"), request.param(), "fit")

    return create_output_directory


@pytest.fixture
def advance_clock(monkeypatch):
    def advance_clock(seconds):
        monkeypatch.setattr(time, "time", lambda get_time=time.time: get_time() + seconds)

    return advance_clock


@pytest.fixture
def publish_model(write_file, tmp_path):
    def publish_model(directory, text, should_acquire=True):
        with directory.acquire_lease() if should_acquire else contextlib.nullcontext():
            directory.publish_files({"model.json": write_file(text)})
            directory.remove_work_directory()

    publish_model.read_result = (tmp_path / "out/model.json").read_text
    return publish_model


@pytest.mark.parametrize("has_finished", [False, True])
def test_expired_lease_is_taken_over_and_its_holder_cannot_publish(
    create_output_directory, advance_clock, publish_model, has_finished
):
    publish_model(create_output_directory("a"), "previous")
    with contextlib.ExitStack() as second_run:
        with (first_directory := create_output_directory("a")).acquire_lease():
            advance_clock(lease.HEARTBEAT_TIMEOUT_SECONDS - 50)
            with pytest.raises(BusyError, match="takes over in 1 min"):
                publish_model(create_output_directory("b"), "too soon")
            advance_clock(60)
            second_run.enter_context((second_directory := create_output_directory("b")).acquire_lease())
            assert publish_model.read_result() == "previous"
            if has_finished:
                publish_model(second_directory, "second", should_acquire=False)
            with pytest.raises(BusyError, match="lost its lease"):
                publish_model(first_directory, "first", should_acquire=False)
            first_directory.remove_work_directory()
        if not has_finished:
            with pytest.raises(BusyError):
                publish_model(create_output_directory("c"), "third")
            publish_model(second_directory, "second", should_acquire=False)
    assert publish_model.read_result() == "second"
    publish_model(create_output_directory("c"), "third")


def test_lease_with_heartbeat_is_not_taken_over(create_output_directory, advance_clock, publish_model, monkeypatch):
    heartbeats, write_heartbeat = threading.Semaphore(0), lease.Lease.write_heartbeat
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(
        lease.Lease, "write_heartbeat", lambda *arguments: write_heartbeat(*arguments) or heartbeats.release()
    )
    with (first_directory := create_output_directory("a")).acquire_lease():
        advance_clock(10 * lease.HEARTBEAT_TIMEOUT_SECONDS)
        while heartbeats.acquire(blocking=False):
            pass
        # Wait for two heartbeats, because the first may have started before advance_clock.
        assert heartbeats.acquire(timeout=60) and heartbeats.acquire(timeout=60)
        with pytest.raises(BusyError):
            publish_model(create_output_directory("b"), "second")
        publish_model(first_directory, "first", should_acquire=False)
    assert publish_model.read_result() == "first"


def test_released_lease_is_acquired_immediately(create_output_directory, publish_model):
    with pytest.raises(KeyboardInterrupt), create_output_directory("a").acquire_lease():
        raise KeyboardInterrupt
    publish_model(create_output_directory("b"), "second")
    assert publish_model.read_result() == "second"


def test_same_host_acquires_lease_of_killed_run_immediately(create_output_directory, publish_model):
    with create_output_directory("a").acquire_lease():  # no file lock is held, as after a killed run
        publish_model(create_output_directory("a"), "second")
    assert publish_model.read_result() == "second"


def test_stalled_storage_does_not_block_other_heartbeats(create_output_directory, monkeypatch):
    is_stalled, is_written, can_resume = threading.Event(), threading.Event(), threading.Event()

    def write_heartbeat(self, storage, directory):
        if directory == "stalled":
            is_stalled.set()
            can_resume.wait()
        elif is_stalled.is_set():
            is_written.set()

    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(lease.Lease, "write_heartbeat", write_heartbeat)
    thread_count = threading.active_count()
    with (output_directory := create_output_directory("a")).acquire_lease():
        output_directory.lease.start_heartbeat(RemoteStorage(), "stalled")
        has_heartbeat = is_written.wait(timeout=60)
        can_resume.set()
    assert has_heartbeat and threading.active_count() <= thread_count
