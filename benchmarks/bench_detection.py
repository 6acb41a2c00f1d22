"""The detection family. bench_pooling.py, bench_nms.py and bench_anchors.py have its tables."""

from collections.abc import Iterator

import bench_anchors
import bench_nms
import bench_pooling
from table import Table


def tables(device: str) -> Iterator[Table]:
    if device == "cpu":
        yield bench_pooling.on_cpu()
    else:
        yield bench_pooling.roi_align_table()
        yield bench_pooling.multiscale_roi_align_table()
        yield bench_pooling.roi_pool_table()
        yield bench_pooling.roi_sample_table()
        yield bench_pooling.roi_crop_table()
    yield bench_nms.nms_table(device)
    if device == "cuda":
        yield bench_nms.nms_memory_table()
        yield bench_nms.scattered_nms_table()
    yield bench_nms.nms_mask_table(device)
    yield bench_anchors.match_anchors_table(device)
