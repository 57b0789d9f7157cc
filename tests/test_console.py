import io
import logging
import sys
import threading
import warnings

from tpukit import console


def test_messages_print_by_default_and_propagate_to_root_logger(read_stderr, caplog):
    console.log_info("100% saved")
    console.log_warning("lost")
    assert read_stderr() == "tpukit: 100% saved\ntpukit: lost\n"
    assert caplog.record_tuples == [("tpukit", 20, "100% saved"), ("tpukit", 30, "lost")]


def test_warning_level_suppresses_info_messages(read_stderr, caplog):
    with caplog.at_level(logging.WARNING, "tpukit"):
        console.log_info("saved")
        console.log_warning("lost")
    assert read_stderr() == "tpukit: lost\n"


def test_message_prints_once_when_root_logger_has_stderr_handler(read_stderr, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    console.log_info("saved")
    assert read_stderr() == "saved\n"


def test_message_to_a_closed_stream_does_not_raise(monkeypatch):
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    console.log_warning("first")
    assert stream.getvalue() == "tpukit: first\n"
    stream.close()
    console.log_warning("second")


def test_warnings_are_ignored_in_one_thread_only(recwarn):
    original_filters = list(warnings.filters)
    with console.ignore_thread_warnings():
        warnings.warn("this thread", stacklevel=1)
        (thread := threading.Thread(target=warnings.warn, args=["another thread"])).start()
        thread.join()
    assert [str(warning.message) for warning in recwarn] == ["another thread"]
    assert warnings.filters == original_filters
