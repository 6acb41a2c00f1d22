"""The Encoding layer and rectified convolution."""
