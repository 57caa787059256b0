"""Row-MNIST with an ordinary model, loss and optimiser, on ck.RNN. Usage: python drop_in.py [MNIST_FOLDER]"""

import sys
from pathlib import Path

import torch
from torch import nn

import cola_kernels as ck
from cola_learn.data.mnist import read_mnist

EPOCHS, BATCH = 3, 64


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.head = nn.RNN(28, 128, batch_first=True), nn.Linear(128, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        output, _ = self.rnn(images / 255)
        return self.head(output.mean(dim=1))  # pooling gives every step a share of the loss


x_train, y_train, x_test, y_test = map(torch.tensor, read_mnist(Path(sys.argv[1]) if sys.argv[1:] else None))
for options in ({"rule": "cola"}, {"rule": "cola", "mu_max": 0}, {"rule": "bptt"}):
    torch.manual_seed(0)
    model = ck.convert(Classifier(), **options)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.002)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x_train)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x_train[rows]), y_train[rows].long()).backward()
            optimiser.step()
    with torch.no_grad():
        print(options, f"test accuracy {(model(x_test).argmax(1) == y_test).float().mean():.2%}")
