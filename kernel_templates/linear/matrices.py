"""What the templates for each of a layer's four matrices share, in any number format."""

from abc import abstractmethod

import torch
from torch import Tensor

from nosa_tune.kernel_templates.examples import HEAD_SHAPE, randn
from nosa_tune.kernel_templates.linear.scaled import Scaled
from nosa_tune.kernel_templates.template import Arguments, Cost, Template
from nosa_tune.kernel_templates.workload import Workload


class Matrix(Template):
    @abstractmethod
    def sizes(self, workload: Workload) -> tuple[int, int]:
        """The weight's numbers of outputs and of inputs."""

    def operands(self, workload: Workload, device: torch.device) -> tuple[Tensor, Tensor]:
        """Makes a random x and weight, whose product has a variance of 1."""
        outputs, inputs = self.sizes(workload)
        weight = randn(workload, device, outputs, inputs).mul_(inputs**-0.5)
        return randn(workload, device, workload.tokens, inputs), weight

    def operand_bytes(self, workload: Workload) -> int:
        """The size of one element of x or of the weight."""
        return workload.dtype.itemsize

    def results(self, workload: Workload) -> int:
        """The number of values that the product gives for each token."""
        return self.sizes(workload)[0]

    def cost(self, workload: Workload) -> Cost:
        (outputs, inputs) = self.sizes(workload)
        tokens = workload.tokens
        read = (tokens + outputs) * inputs * self.operand_bytes(workload)
        written = tokens * self.results(workload) * workload.dtype.itemsize
        return Cost(flops=2 * tokens * outputs * inputs, bytes=read + written)


class QkvMatrix(Matrix):
    depends_on = ("hidden", *HEAD_SHAPE, "tokens")

    def sizes(self, workload: Workload) -> tuple[int, int]:
        return (workload.q_heads + 2 * workload.kv_heads) * workload.head_dim, workload.hidden

    def bias(self, workload: Workload, device: torch.device) -> Tensor:
        return randn(workload, device, self.results(workload))


class GateUpMatrix(Matrix):
    """Gate and up rows alternate, which puts each pair in one thread for SwiGLU."""

    depends_on = ("hidden", "mlp", "tokens")

    def sizes(self, workload: Workload) -> tuple[int, int]:
        return 2 * workload.mlp, workload.hidden

    def results(self, workload: Workload) -> int:
        return workload.mlp


class AddingMatrix(Matrix):
    """A product that is added to the residual stream. Its last arguments are `factor, states`."""

    def reference(
        self, x: Tensor | Scaled, weight: Tensor | Scaled, factor: float, states: Tensor
    ) -> None:
        states.copy_(torch.addmm(states.float(), x.float(), weight.float().T, alpha=factor))

    def residual(self, workload: Workload, device: torch.device) -> tuple[float, Tensor]:
        return 0.75, randn(workload, device, workload.tokens, workload.hidden)

    def overwrites(self, arguments: Arguments) -> list[Tensor]:
        return [arguments[-1]]

    def restore(self, arguments: Arguments) -> None:
        states: Tensor = arguments[-1]
        states.normal_(generator=torch.Generator(states.device).manual_seed(0))


class OutputMatrix(AddingMatrix):
    depends_on = ("hidden", "q_heads", "head_dim", "tokens")

    def sizes(self, workload: Workload) -> tuple[int, int]:
        return workload.hidden, workload.q_heads * workload.head_dim


class DownMatrix(AddingMatrix):
    depends_on = ("hidden", "mlp", "tokens")

    def sizes(self, workload: Workload) -> tuple[int, int]:
        return workload.hidden, workload.mlp
