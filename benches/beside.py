"""What the scripts that run under benches/with-brokers share: the two brokers, and a table of both."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

BENCHES = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Broker:
    name: str
    port: int

    @property
    def url(self) -> str:
        return f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"


def brokers() -> tuple[Broker, Broker]:
    """RabbitMQ and Leveret. If they are not running, this script starts again with them."""
    if "BROKERS_DIR" not in os.environ:
        starter = BENCHES / "with-brokers"
        os.execv(starter, [str(starter), sys.executable, *sys.argv])
    return Broker("RabbitMQ", int(os.environ["RABBITMQ_PORT"])), Broker(
        "Leveret", int(os.environ["LEVERET_PORT"])
    )


def folder() -> Path:
    return Path(os.environ["BROKERS_DIR"])


def figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{value:,.0f}"


@dataclass
class Table:
    """Each case's time on each broker at two sizes."""

    title: str
    sizes: tuple[int, int]
    as_rates: bool = False
    seconds: dict[str, dict[tuple[str, int], float]] = field(default_factory=dict)

    def add(self, case: str, broker: Broker, size: int, seconds: float) -> None:
        self.seconds.setdefault(case, {})[broker.name, size] = seconds

    def cell(self, seconds: float | None) -> str:
        if seconds is None:
            return "-"
        return f"{figure(1 / seconds)}/s" if self.as_rates else f"{figure(seconds * 1000)} ms"

    def show(self) -> None:
        def times(above: float | None, below: float | None) -> str:
            return f"{figure(above / below)}×" if above and below else "-"

        names = ("RabbitMQ", "Leveret")
        lines = [["Case", "Size", *names, "Ratio", *(f"{name} growth" for name in names)]]
        small, large = self.sizes
        for case, seconds in self.seconds.items():
            growth = [times(seconds.get((name, large)), seconds.get((name, small))) for name in names]
            for label, size, last in [(case, small, ["", ""]), ("", large, growth)]:
                pair = [seconds.get((name, size)) for name in names]
                lines.append([label, f"{size:,}", *map(self.cell, pair), times(*pair), *last])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print(self.title)
        for line in lines:
            print("".join(f"  {cell:{width}}" for cell, width in zip(line, widths, strict=True)).rstrip())
        print(flush=True)
