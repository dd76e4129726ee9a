"""Runs programs on a batch back end, and isolates the files that its decoder refuses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from actors import backends
from actors import operations as op
from actors.backends import cpu
from actors.backends.program import MAX_BATCH, Program, compile_program
from actors.block_work import BlockWork
from actors.failures import BackendBroken
from actors.media.jpeg import Jpeg, read_jpeg_header
from actors.samples import Images, Sample

# With one largest image more, a batch's bytes can still be indexed by int32.
_BATCH_PIXELS = 300_000_000
_TOLERATED_ERROR = 2.0

DeviceRows = list[tuple[list[int], Any]]
"""Rows of a block, and the batch on the device that holds their images."""


class Batcher:
    def __init__(self, name: str, device: str) -> None:
        self._description = f"the {name} back end does not work on {device}"
        try:
            self.backend = backends.create(name, device)
        except Exception as error:
            raise BackendBroken(f"{self._description}: {error!r:.800}") from error
        self._check()

    def fill(self, work: BlockWork, keep_on_device: bool) -> DeviceRows:
        on_host: dict[int, Images | None] = {}
        programs: dict[int, Program] = {}
        waiting: dict[int, tuple[Sample, Sequence[op.Operation]]] = {}
        for row in work.rows:
            if (sample := work.open(row)) is None:
                continue
            if compiled := self._compile(sample):
                programs[row], waiting[row] = compiled[0], (sample, compiled[1])
            elif images := work.attempt(row, cpu.render, sample):
                # Copies, or a crop would keep the full-size image alive.
                on_host[row] = {name: image.copy() for name, image in images.items()}
        kept: DeviceRows = []
        for rows, batch in self._run(programs):
            tails = [waiting.pop(row) for row in rows]
            if keep_on_device and not any(sample.pause or pending for sample, pending in tails):
                kept.append((rows, batch))
                continue
            for row, (sample, pending), image in zip(
                rows, tails, self.backend.to_host(batch), strict=True
            ):
                on_host[row] = work.attempt(row, cpu.finish, sample, image, pending)
        for row, (sample, _) in waiting.items():  # refused; the host decodes it or says why not
            on_host[row] = work.attempt(row, cpu.render, sample)
        for row in work.rows:
            work.write(on_host.get(row))
        return kept

    def _compile(self, sample: Sample) -> tuple[Program, Sequence[op.Operation]] | None:
        """None if the host does better to make the whole sample."""
        jpeg = sample.content
        if not isinstance(jpeg, Jpeg) or not jpeg.is_plain or sample.forks_at_once:
            return None
        return compile_program(jpeg, sample.operations, antialiases=self.backend.antialiases)

    def _run(self, programs: Mapping[int, Program]) -> Iterator[tuple[list[int], Any]]:
        """Some rows and their batch on the device. A row that the decoder refuses is in none."""
        forms: dict[object, list[int]] = defaultdict(list)
        for row, program in programs.items():
            forms[program.form].append(row)
        for rows in forms.values():
            start = pixels = 0
            for stop, row in enumerate(rows, 1):
                pixels += programs[row].jpeg.height * programs[row].jpeg.width
                if stop == len(rows) or stop - start == MAX_BATCH or pixels > _BATCH_PIXELS:
                    yield from self._bisect(rows[start:stop], programs)
                    start, pixels = stop, 0

    def _bisect(
        self, rows: list[int], programs: Mapping[int, Program]
    ) -> Iterator[tuple[list[int], Any]]:
        """The decoders fail a whole batch without saying for which file."""
        try:
            batch = self.backend.run([programs[row] for row in rows])
        except (RuntimeError, ValueError):
            if len(rows) == 1:
                self._check()  # the fault may be the device's, not the file's
                return
            yield from self._bisect(rows[: len(rows) // 2], programs)
            yield from self._bisect(rows[len(rows) // 2 :], programs)
        else:
            yield rows, batch

    def _check(self) -> None:
        """Compare with the `cpu` back end on a known image."""
        ramp = np.linspace(30, 220, 96)
        pixels = np.dstack(np.broadcast_arrays(ramp, ramp[:, None], ramp[::-1])).astype(np.uint8)
        jpeg = read_jpeg_header(bytearray(cv2.imencode(".jpg", pixels)[1]), exif=False)
        operations = [
            op.Crop(8, 16, 70, 60),
            op.Resize(48, 40, "bilinear", antialias=False),
            op.Flip(horizontal=True),
            op.Contrast(0.8),
            op.Saturation(0.7),
            op.Brightness(0.9),
        ]
        compiled = compile_program(jpeg, operations, antialiases=False)
        assert compiled is not None
        try:
            (found,) = self.backend.to_host(self.backend.run([compiled[0]]))
            image, rest = cpu.decode(jpeg, operations)
            error = np.abs(found - cpu.run(rest, image).astype(float)).mean()
        except Exception as failure:
            raise BackendBroken(f"{self._description}: {failure!r:.800}") from failure
        if error > _TOLERATED_ERROR:
            raise BackendBroken(f"{self._description}: its pixels are off by {error:.1f} of 255")
