"""What is known of one file while it is read: how much text it has given, and what was left unread."""

from kvpack.errors import some_of
from kvpack.format.document import check_length

HIDDEN = "hidden text"
STRUCK = "struck-out or deleted text"
COMMENTS = "comments"
PICTURES = "pictures"
OBJECTS = "embedded files"
ATTACHMENTS = "attachments"


class Report:
    def __init__(self, label: str) -> None:
        self.label = label
        self._num_characters = 0
        self._unread: dict[str, dict[str, None]] = {}
        self._remarks: dict[str, None] = {}

    def count(self, num_characters: int) -> None:
        """Readers count text as they make it, so that a small file that repeats itself is refused early."""
        self._num_characters += num_characters
        check_length(self._num_characters, self.label)

    def left_out(self, kind: str, name: object = None) -> None:
        names = self._unread.setdefault(kind, {})
        if name:
            names[str(name)[:80]] = None

    def remark(self, note: str) -> None:
        self._remarks[note] = None

    @property
    def unread(self) -> str:
        return "; ".join(f"{kind} ({some_of(names, 10)})" if names else kind for kind, names in self._unread.items())

    @property
    def notes(self) -> tuple[str, ...]:
        unread = [f"{self.label} has parts that the model will not see: {self.unread}."] if self._unread else []
        return (*unread, *self._remarks)
