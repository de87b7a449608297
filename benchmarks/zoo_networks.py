"""Small networks with untrained weights, for architectures that have no small published model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as fn


def _convolutions(*channels: int, stride: int = 1, norm: Any = nn.Identity) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in zip(channels, channels[1:], strict=False):  # noqa: RUF007
        layers += [nn.Conv2d(before, after, 3, stride, 1), norm(after), nn.ReLU()]
    return nn.Sequential(*layers)


def _grid(height: Any, width: Any) -> Tensor:
    """Each point's x and y."""
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([columns, rows], -1).float()


class Flow(nn.Module):
    """After RAFT: a pyramid of correlations, a convolutional GRU and convex upsampling."""

    def __init__(self) -> None:
        super().__init__()
        self.features = _convolutions(3, 16, 32, 48, stride=2, norm=nn.InstanceNorm2d)
        self.context = _convolutions(3, 16, 32, 64, stride=2)
        self.motion = _convolutions(2 * 25 + 2, 48, 32)
        self.update, self.reset, self.candidate = (nn.Conv2d(96, 32, 3, 1, 1) for _ in range(3))
        self.step, self.blend = nn.Conv2d(32, 2, 3, 1, 1), nn.Conv2d(32, 9 * 64, 1)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        here, there = self.features(torch.cat([first, second])).chunk(2)
        _, depth, height, width = map(int, here.shape)
        volume = here.flatten(2).transpose(1, 2) @ there.flatten(2) / depth**0.5
        volume = volume.reshape(-1, 1, height, width)
        pyramid = volume, fn.avg_pool2d(volume, 2)
        hidden, context = self.context(first).chunk(2, 1)
        hidden, flow = hidden.tanh(), first.new_zeros(1, 2, height, width)
        for _ in range(3):
            centres = (_grid(height, width) + flow.permute(0, 2, 3, 1)).reshape(-1, 1, 1, 2)
            seen = [flow]
            for level, scores in enumerate(pyramid):
                last = torch.tensor([(width >> level) - 1, (height >> level) - 1])
                points = (centres / 2**level + _grid(5, 5) - 2) * 2 / last - 1
                window = fn.grid_sample(scores, points, align_corners=True)
                seen.append(window.reshape(1, height, width, -1).permute(0, 3, 1, 2))
            x = torch.cat([context, self.motion(torch.cat(seen, 1))], 1)
            both = torch.cat([hidden, x], 1)
            update, reset = self.update(both).sigmoid(), self.reset(both).sigmoid()
            candidate = self.candidate(torch.cat([reset * hidden, x], 1)).tanh()
            hidden = (1 - update) * hidden + update * candidate
            flow = flow + self.step(hidden)
        blend = self.blend(hidden).reshape(1, 1, 9, 8, 8, height, width).softmax(2)
        near = fn.unfold(8 * flow, 3, padding=1).reshape(1, 2, 9, 1, 1, height, width)
        return (blend * near).sum(2).permute(0, 1, 4, 2, 5, 3).reshape(1, 2, 8 * height, 8 * width)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths, norm = (16, 32), lambda channels: nn.GroupNorm(4, channels)
        self.down = nn.ModuleList([_convolutions(3, 16, 16, norm=norm), _convolutions(16, 32, 32)])
        self.middle = _convolutions(32, 64, 64, norm=nn.BatchNorm2d)
        self.grow = nn.ModuleList([nn.ConvTranspose2d(2 * n, n, 4, 2, 1) for n in widths[::-1]])
        self.up = nn.ModuleList([_convolutions(2 * n, n, n) for n in widths[::-1]])
        self.classes = nn.Conv2d(16, 5, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = fn.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, up, skip in zip(self.grow, self.up, skips[::-1], strict=True):
            x = grow(x)
            x = fn.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = up(torch.cat([skip, x], 1))
        return fn.interpolate(self.classes(x), scale_factor=2, mode="bilinear").log_softmax(1)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.tags = nn.Embedding(5000, 64), nn.Linear(256, 17)
        self.lstm = nn.LSTM(64, 128, 2, batch_first=True, bidirectional=True)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(self.words(words), lengths, True, False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True)
        return self.tags(states).log_softmax(-1)


class _Suppress(torch.autograd.Function):
    """Only its export counts: ONNX's operator chooses the boxes."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros(2, 3, dtype=torch.long)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any) -> Any:
        limits = (graph.op("Constant", value_t=torch.tensor([x])) for x in (20, 0.4, 0.3))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


class Detector(nn.Module):
    """One stage, with the best boxes chosen and suppressed in the graph, and a mask for each."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = _convolutions(3, 16, 32, 32, stride=2, norm=nn.InstanceNorm2d)
        self.coarse, self.head = _convolutions(32, 32, stride=2), nn.Conv2d(32, 4 + 3 + 32, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        fine = self.fine(image)
        features = fine + fn.interpolate(self.coarse(fine), fine.shape[2:])
        sides, scores, masks = self.head(features).flatten(2)[0].T.split([4, 3, 32], 1)
        centres = _grid(*fine.shape[2:]).reshape(-1, 2)
        boxes = 8 * torch.cat([centres - sides[:, :2].exp(), centres + sides[:, 2:].exp()], 1)
        scores = scores.sigmoid()
        likely = scores.amax(1) > 0.5
        boxes, scores, masks = boxes[likely], scores[likely], masks[likely]
        count = torch.minimum(torch.as_tensor(scores.shape[0]), torch.tensor(100))
        best = scores.amax(1).topk(count).indices
        _, labels, kept = _Suppress.apply(boxes[best][None], scores[best].T[None]).unbind(1)
        kept = best[kept]
        shapes = torch.einsum("nc,chw->nhw", masks[kept], features[0]).sigmoid()
        return boxes[kept], scores[kept, labels], labels, shapes
