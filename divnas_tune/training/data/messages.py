"""Messages that tell the user how a data set was read."""

from dataclasses import dataclass, field


@dataclass
class LoadMessages:
    """The notes and warnings that accumulate while one data set loads."""

    lines: list[str] = field(default_factory=list)
    """Every distinct message, in order, warnings included."""
    warnings: list[str] = field(default_factory=list)
    """The messages about images that were left out or may be mislabeled."""

    def add_note(self, message: str) -> None:
        """Record `message`, unless it is already recorded."""
        if message not in self.lines:
            self.lines.append(message)

    def add_warning(self, message: str) -> None:
        """Record `message` as both a note and a warning."""
        self.add_note(message)
        self.warnings.append(message)
