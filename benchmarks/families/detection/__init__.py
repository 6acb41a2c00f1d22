"""RoI pooling, NMS and anchor matching."""

# The columns of the original kernels' times.
DETECTRON, ENCODING = "Detectron.pytorch (recorded)", "PyTorch-Encoding (recorded)"
