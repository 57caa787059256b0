"""Trains ck.RNN on small digits, read row by row, with and without self-lateral propagation on Adam's steps."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import cola_kernels as ck

X, y = load_digits(return_X_y=True)
images, labels = torch.tensor(X, dtype=torch.float32).reshape(-1, 8, 8) / 16, torch.tensor(y)
test = torch.arange(len(labels)) % 5 == 0

accuracy, weights = {}, {}
for name in ("no SLP", "SLP"):
    torch.manual_seed(0)
    rnn, head = ck.RNN(8, 64, batch_first=True), nn.Linear(8 * 64, 10)
    optimizer = torch.optim.Adam([*rnn.parameters(), *head.parameters()], lr=0.005)
    if name == "SLP":
        ck.slp.attach(optimizer, ck.slp.preset("both", 0.1))

    for rows in torch.multinomial((~test).float().expand(250, -1), 32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(rnn(images[rows])[0].flatten(1)), labels[rows]).backward()
        optimizer.step()

    with torch.no_grad():
        accuracy[name] = (head(rnn(images[test])[0].flatten(1)).argmax(1) == labels[test]).float().mean().item()
        weights[name] = rnn.weight_hh_l0.mean().item()
    print(f"{name}: test accuracy {accuracy[name]:.1%}, mean recurrent weight {weights[name]:+.4f}")
