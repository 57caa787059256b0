"""A net learns to repeat five letters after a long silence. It sees 50 steps at a time, and keeps none of them.

A fixed bank of resonators holds the past, and COLA teaches the layer above to read it.
"""

import time

import torch

import cola_kernels as ck

torch.manual_seed(0)
LETTERS, ITEMS, ROWS, CHUNK = "ABCDEFGH", 5, 32, 50
CODES = torch.eye(len(LETTERS) + 1)  # one input for each letter, and one that asks for them back
SILENCE, QUESTION = torch.zeros(CHUNK, ROWS, len(CODES)), CODES[-1].expand(ITEMS, ROWS, -1)


def listen(net: ck.OnlineRNN, letters: torch.Tensor, delay: int) -> torch.Tensor:
    """The net's state after the letters and the silence."""
    _, state = net(CODES[letters])
    for _ in range(delay // CHUNK):
        _, state = net(SILENCE, state)
    return state


def spell(letters: torch.Tensor) -> str:
    return "".join(LETTERS[letter] for letter in letters[:, 0])


accuracy = {}
print(f"{'delay':>6} {'shown':>6} {'untrained':>10} {'trained':>8} {'right':>6} {'seconds':>8} {'state':>8}")
for delay in (100, 300, 1000):
    cells = [ck.cells.LRU(memory=delay + 2 * ITEMS), ck.cells.Tanh(recurrent=False)]
    net = ck.OnlineRNN(len(CODES), 128, len(LETTERS), cell=cells, lr=0.05)
    unseen = torch.randint(len(LETTERS), (ITEMS, ROWS))
    before = net(QUESTION, listen(net, unseen, delay))[0].argmax(-1)

    start = time.perf_counter()
    for _ in range(150):
        letters = torch.randint(len(LETTERS), (ITEMS, ROWS))
        state = net.learn(QUESTION, letters, listen(net, letters, delay)).state
    seconds = time.perf_counter() - start

    after = net(QUESTION, listen(net, unseen, delay))[0].argmax(-1)
    accuracy[delay] = (after == unseen).float().mean().item()
    print(
        f"{delay:>6} {spell(unseen):>6} {spell(before):>10} {spell(after):>8} {accuracy[delay]:>6.0%} {seconds:>8.1f} "
        f"{state.nbytes // 1000:>5} kB"
    )
print("The state is all that passes from one chunk to the next, and its size does not depend on the delay.")
