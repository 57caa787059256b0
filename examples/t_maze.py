"""An actor-critic agent learns a T-maze online. A cue at the start says which way to turn after a corridor of 20.

The layer is called one step at a time, in constant memory. Its traces carry credit from the reward back to the cue.
"""

import torch
from torch import nn

import cola_kernels as ck

CORRIDOR, MAZES, STEPS_PER_UPDATE, UPDATES, DISCOUNT = 20, 32, 8, 300, 0.98
LEFT, RIGHT, FORWARD = range(3)
torch.manual_seed(0)


class Mazes:
    def __init__(self) -> None:
        self.position, self.goal = torch.zeros(MAZES, dtype=torch.long), torch.randint(2, (MAZES,))

    def observe(self) -> torch.Tensor:
        """One-hot: the cue for left, the cue for right, the corridor, or the junction."""
        seen = torch.where(self.position == 0, self.goal, 2 + (self.position > CORRIDOR))
        return nn.functional.one_hot(seen, 4).float()[None]

    def step(self, action: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The rewards, and which episodes ended. Walking into a wall costs a little."""
        junction = self.position > CORRIDOR
        done, moved = junction & (action != FORWARD), ~junction & (action == FORWARD)
        reward = torch.where(done, torch.where(action == self.goal, 4.0, 0.0), torch.where(moved, 0.0, -0.1))
        self.position = (self.position + moved) * ~done
        self.goal = torch.where(done, torch.randint(2, (MAZES,)), self.goal)
        return reward, done


layer, head = ck.Recurrent(4, 32, cell="gru"), nn.Linear(32, 4)  # three actions and the value
optimiser = torch.optim.Adam([*layer.parameters(), *head.parameters()], lr=0.01)
mazes, state, traces = Mazes(), None, layer.initial_traces(MAZES)
for _ in range(UPDATES):
    steps = []
    for _ in range(STEPS_PER_UPDATE):
        hidden, state = layer(mazes.observe(), state, traces=traces)
        outputs = head(hidden[0])
        action = torch.multinomial(outputs[:, :3].softmax(1), 1)[:, 0]
        reward, done = mazes.step(action)
        steps.append((outputs, action, reward, done))
        traces.reset(done)
        state = state * ~done[:, None]

    outputs, actions, rewards, dones = map(torch.stack, zip(*steps, strict=True))
    with torch.no_grad():
        future = head(layer(mazes.observe(), state)[0][0])[:, 3]
        for t in reversed(range(STEPS_PER_UPDATE)):
            rewards[t] = future = rewards[t] + DISCOUNT * future * ~dones[t]
    policy, advantage = torch.distributions.Categorical(logits=outputs[..., :3]), rewards - outputs[..., 3]
    loss = -policy.log_prob(actions) * advantage.detach() + 0.5 * advantage.square() - 0.02 * policy.entropy()
    optimiser.zero_grad()
    loss.mean().backward()
    optimiser.step()

# With learning off, each of 32 new mazes is walked by the agent's best actions.
mazes, state = Mazes(), None
with torch.no_grad():
    for _ in range(CORRIDOR + 2):
        hidden, state = layer(mazes.observe(), state)
        reward, _ = mazes.step(head(hidden[0])[:, :3].argmax(1))
solved = (reward > 0).float().mean()
print(f"the agent solves {solved:.0%} of new mazes")
