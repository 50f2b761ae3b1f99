from dataclasses import dataclass, field


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)  # the file would answer otherwise than its source
    notes: list[str] = field(default_factory=list)  # differences that do no harm, or that GGUF cannot avoid

    def add(self, message: str, is_fault: bool = True) -> None:
        (self.faults if is_fault else self.notes).append(message)
