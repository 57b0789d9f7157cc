"""Saves and restores the file of a `CSVLogger`, so that repeated epochs are not logged twice."""

from typing import Any


class CsvLoggerState:
    """Holds the state of `csv_logger`, whose file may also have the rows of other runs."""

    def __init__(self, csv_logger: Any) -> None:
        self._logger = csv_logger
        self._saved_content: str | None = None
        self._ambiguous_rows: list[str] = []

    def get_state(self) -> dict[str, Any]:
        """Returns the content and the column names of the log file."""
        return {"text": self._read_log_file(), "keys": self._logger.keys}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores the column names, and keeps the content for `rewind_file`."""
        self._saved_content, self._logger.keys = state["text"], state["keys"]

    def rewind_file(self, epoch: int, owns_later_rows: bool) -> None:
        """Restores the saved content, which this run continues with the row for `epoch`.

        If `owns_later_rows`, the rows numbered from `epoch` on are this run's, and are dropped.
        """
        csv_logger, saved_content = self._logger, self._saved_content
        if saved_content is None:
            return
        keys = csv_logger.keys
        csv_logger.on_train_end()
        content = self._read_log_file()
        if content.startswith(saved_content):
            rows = content[len(saved_content) :].splitlines(keepends=True)
            header = rows.pop(0) if rows and rows[0].startswith(f"epoch{csv_logger.sep}") else ""
            own_count = 0
            while rows[own_count:] and rows[own_count].startswith(
                f"{epoch + own_count}{csv_logger.sep}"
            ):
                own_count += 1
            self._ambiguous_rows = [] if owns_later_rows else rows[:own_count]
            rows = rows[own_count:] if owns_later_rows else rows
            content = saved_content + (header + "".join(rows) if rows else "")
        else:
            content = (
                saved_content if saved_content.startswith(content) else content + saved_content
            )
        self._write_log_file(content)
        original_append, csv_logger.append = csv_logger.append, True
        csv_logger.on_train_begin()
        csv_logger.append, csv_logger.keys = original_append, keys

    def remove_repeated_rows(self) -> None:
        """Removes each row that may be another run's, once this run has logged an equal one."""
        rows = self._read_log_file().splitlines(keepends=True) if self._ambiguous_rows else []
        if repeated_rows := [row for row in self._ambiguous_rows if rows.count(row) > 1]:
            for row in repeated_rows:
                rows.remove(row)
            self._write_log_file("".join(rows))

    def _write_log_file(self, content: str) -> None:
        with self._open_log_file("wb") as file:
            file.write(content.encode(errors="surrogateescape"))

    def _open_log_file(self, mode: str) -> Any:
        """Opens the log file, which may be local or a URL, in `mode`."""
        if "://" in self._logger.filename:
            import tensorflow as tf  # Keras also needs TensorFlow to open a URL

            return tf.io.gfile.GFile(self._logger.filename, mode)
        return open(self._logger.filename, mode)

    def _read_log_file(self) -> str:
        """Returns the content of the log file, or "" if reading fails."""
        try:
            with self._open_log_file("rb") as file:
                return file.read().decode(errors="surrogateescape")
        except Exception:  # a log file on an unavailable Drive must not prevent a save
            return ""
