"""What an installed package must be able to do."""

import io

import torch

import encoding_ops

torch.manual_seed(0)
model = torch.nn.Sequential(
    encoding_ops.nn.RFConv2d(3, 8, 3, padding=1),
    encoding_ops.nn.SyncBatchNorm(8, activation="relu"),
    encoding_ops.nn.Encoding(D=8, K=4),
)
x = torch.randn(4, 3, 8, 8)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
losses = []
for _ in range(30):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 2, losses

file = io.BytesIO()
if hasattr(torch.jit, "script"):
    torch.jit.save(torch.jit.script(model.eval()), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
else:
    torch.export.save(torch.export.export(model.eval(), (x,)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
torch.testing.assert_close(loaded(x), model(x))
print("trained, scripted and ran")
