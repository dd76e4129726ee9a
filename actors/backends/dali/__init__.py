"""The `dali` back end: DALI's decoder and operators, and the `torch` kernels for the rest."""

from functools import cached_property

from actors.backends import torch
from actors.backends.dali import kernels
from actors.backends.dali.decoder import DaliDecoder
from actors.backends.dali.graphs import Graphs


class DaliBackend(torch.TorchBackend):
    def __init__(self, device: str, *, regions: bool = True, fuses: bool = False) -> None:
        super().__init__(device, regions=regions, fuses=fuses)
        self._graphs = Graphs(self.device)
        self.kernels = kernels.table(self._graphs, self.kernels)

    @cached_property
    def decoder(self) -> DaliDecoder:
        return DaliDecoder(self._graphs, regions=self.regions)
