"""Event-driven spiking networks, on one thread"""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import event_reference
from loopfuse import events
from options import Options
from table import ABSENT, Table, milliseconds, ratio
from timing import race, seconds

SPEED_UP_FLOOR = 500
EVENT_RATE_FLOOR = 5e6
SPARSE_COST_CEILING = 3
BACKWARD_CEILING = 2

Outcome = tuple[Tensor, Tensor]  # first spikes, and the gradient of their mean for the weights


def outcome(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def against_the_reference(rounds: int) -> None:
    parameters, (times, sources), weight, delay, t_end = event_reference.example(
        "underdamped", n_inputs=20, n_neurons=50
    )
    leaves = [leaf.requires_grad_() for leaf in (*vars(parameters).values(), times, weight, delay)]
    neuron = events.Resonant(*vars(parameters).values())

    def reference() -> None:
        spikes, _ = event_reference.simulate(parameters, (times, sources), weight, delay, t_end)
        torch.autograd.grad(spikes.mean(), leaves)

    def engine() -> None:
        run = events.simulate(neuron, (times[None], sources[None]), weight, delay, t_end)
        torch.autograd.grad(run.times.mean(), leaves)

    fast, slow = race({"engine": engine}, rounds)["engine"], seconds(reference)
    table = Table(
        "forward and backward".ljust(21),
        "loopfuse, ms",
        "reference, ms",
        "speed-up",
        "floor".ljust(12),
    )
    floor = f"{SPEED_UP_FLOOR}: {outcome(slow >= SPEED_UP_FLOOR * fast)}"
    table.add(
        "20 inputs, 50 neurons", milliseconds(fast), milliseconds(slow), ratio(slow / fast), floor
    )


def eventax_call(times: Tensor, weight: Tensor, hidden: int, t_end: float) -> Callable[[], Outcome]:
    """The same layers in Eventax. Its default solver, Euler, would not reach the same spikes."""
    import diffrax
    import equinox
    import jax
    import optimistix
    from eventax.evnn import FFEvNN
    from eventax.neuron_models import LIF

    inputs = times.shape[1]
    network = FFEvNN(
        [hidden, weight.shape[1] - hidden],
        inputs,
        LIF,
        t_end,
        key=jax.random.key(0),
        dtype=jax.numpy.float64,
        solver=diffrax.Tsit5(),
        solver_stepsize=1.0,
        # Newton's method, the default, fails to converge on some spikes at this tolerance.
        root_finder=optimistix.Bisection(1e-6, 1e-6, flip=False),
        max_event_steps=256,
        thresh=1.0,
        tmem=20.0,
        tsyn=5.0,
        init_bias=0.0,
        init_weights=weight.detach().roll(-inputs, 0).numpy(),  # its inputs come last
    )

    @equinox.filter_jit
    @functools.partial(equinox.filter_grad, has_aux=True)
    def differentiate(network: FFEvNN) -> tuple[jax.Array, jax.Array]:
        first = jax.lax.map(network.ttfs, times[..., None].numpy())
        return first.mean(), first

    def call() -> Outcome:
        gradients, first = differentiate(network)
        gradient = torch.from_dlpack(gradients.neuron_model.weights)
        return torch.from_dlpack(first), gradient.roll(inputs, 0)

    return call


def against_eventax(rounds: int) -> None:
    """Raises unless both give the same first spikes and gradients."""
    import jax

    inputs, hidden, outputs, batch, t_end = 5, 200, 3, 32, 50.0
    layers = torch.normal(1.5, 0.78, (inputs, hidden)), torch.normal(0.93, 0.1, (hidden, outputs))
    weight = torch.nn.functional.pad(torch.block_diag(*layers), (0, 0, 0, outputs)).double()
    weight.requires_grad_()
    times = 30 * torch.rand(batch, inputs, dtype=torch.float64)
    spikes = times, torch.arange(inputs).expand_as(times)
    neuron, mask = events.LIF(tau_m=20.0, tau_s=5.0), weight != 0

    def engine() -> Outcome:
        run = events.simulate(neuron, spikes, weight, None, t_end, mask=mask)
        first = run.first_spikes()[:, hidden:]
        return first, *torch.autograd.grad(first.mean(), weight)

    with jax.enable_x64(True):
        peer = eventax_call(times, weight, hidden, t_end)
        torch.testing.assert_close(peer(), engine(), rtol=0, atol=1e-4)
        fast, slow = race({"engine": engine, "eventax": peer}, rounds).values()
    table = Table("forward and backward".ljust(21), "loopfuse, ms", "Eventax, ms", "speed-up")
    table.add("5-200-3 LIF, batch 32", milliseconds(fast), milliseconds(slow), ratio(slow / fast))


@dataclass
class Network:
    """A recurrent network with a delay per synapse, in which inhibition keeps the rates steady."""

    neuron: events.Neuron
    inputs: tuple[Tensor, Tensor]
    weight: Tensor
    delay: Tensor
    t_end: float

    def forward(self) -> tuple[Tensor, int]:
        run = events.simulate(self.neuron, self.inputs, self.weight, self.delay, self.t_end)
        return run.times[0].mean(), run._arrivals


def random_network(neuron: events.Neuron, gain: float, neurons: int, t_end: float) -> Network:
    """Every sender has 100 synapses, and each input fires 100 times a second."""
    fan_out, inputs = 100, neurons // 5
    senders = inputs + neurons
    spacing = neurons // fan_out
    targets = spacing * torch.arange(fan_out) + torch.randint(spacing, (senders, fan_out))
    weight = torch.randn(senders, fan_out, dtype=torch.float64)
    weight[:inputs] = gain * (0.2 + 0.1 * weight[:inputs])
    weight[inputs:] = gain * (-0.02 + 0.05 * weight[inputs:])
    delay = 1 + 4 * torch.rand_like(weight)
    if neurons > fan_out:
        indices = torch.stack([torch.arange(senders).repeat_interleave(fan_out), targets.flatten()])
        weight, delay = (
            torch.sparse_coo_tensor(
                indices, values.flatten(), (senders, neurons), check_invariants=True
            ).coalesce()
            for values in (weight, delay)
        )
    count = int(0.1 * t_end * inputs)
    spikes = t_end * torch.rand(1, count, dtype=torch.float64), torch.randint(inputs, (1, count))
    return Network(neuron, spikes, weight.requires_grad_(), delay.requires_grad_(), t_end)


def measure(network: Network, rounds: int) -> tuple[int, float, float]:
    """The arrivals, and the seconds of forward and of backward."""
    loss, arrivals = network.forward()
    leaves = network.weight, network.delay
    calls = {
        "forward": network.forward,
        "backward": lambda: torch.autograd.grad(loss, leaves, retain_graph=True),
    }
    forward, backward = race(calls, rounds).values()
    return arrivals, forward, backward


def networks() -> dict[str, Network]:
    return {
        "LIF, 100 dense": random_network(events.LIF(), 1, 100, 2000),
        "LIF, 10,000 sparse": random_network(events.LIF(), 1, 10_000, 100),
        "Izhikevich, 100 dense": random_network(events.Izhikevich(), 5, 100, 1000),
    }


def run(options: Options) -> None:
    if options.rows:
        return
    torch.set_num_threads(1)
    against_the_reference(options.rounds)
    print()
    if importlib.util.find_spec("eventax") is None:
        print("For a comparison with Eventax, run `pip install eventax`.")
    elif "jax" in options.against:
        with torch.random.fork_rng():  # so that the networks below stay the same
            against_eventax(options.rounds)
    print()
    table = Table(
        "network".ljust(21),
        "arrivals",
        "forward, M/s",
        "training, M/s",
        "backward / forward",
        "floor for training".ljust(26),
    )
    costs = []
    for name, network in networks().items():
        arrivals, forward, backward = measure(network, min(options.rounds, 3))
        costs.append((forward + backward) / arrivals)
        floor = ABSENT
        if name == "LIF, 100 dense":
            floor = f"{EVENT_RATE_FLOOR / 1e6:.0f} M/s: {outcome(costs[0] * EVENT_RATE_FLOOR <= 1)}"
        elif name.endswith("sparse"):
            relative = costs[-1] / costs[0]
            floor = f"{ratio(relative)} dense cost: {outcome(relative <= SPARSE_COST_CEILING)}"
        table.add(
            name,
            f"{arrivals:,}",
            f"{arrivals / forward / 1e6:.1f}",
            f"{1 / costs[-1] / 1e6:.1f}",
            f"{ratio(backward / forward)}: {outcome(backward <= BACKWARD_CEILING * forward)}",
            floor,
        )
    torch.set_num_threads(options.threads)
