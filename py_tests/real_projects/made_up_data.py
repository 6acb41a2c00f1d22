"""Tiny data sets in the formats of Vimeo-90K, Middlebury, Sintel, COCO and PASCAL VOC."""

import json

import numpy as np
from PIL import Image

from repositories import write

BOX = 24, 16, 88, 72  # of the one object in every picture


def save_picture(path, height, width, shift=0):
    """Smooth colours, moved to the right by `shift` pixels."""
    coarse = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    picture = np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.roll(picture, shift, axis=1)).save(path)


def read_flow(path):
    width, height = np.fromfile(path, np.int32, count=2, offset=4)
    return np.fromfile(path, np.float32, offset=12).reshape(height, width, 2)


def vimeo(root):
    for frame in range(3):
        save_picture(root / f"sequences/1/1/im{frame + 1}.png", 256, 448, frame)
    write(root, dict.fromkeys(["tri_trainlist.txt", "tri_testlist.txt"], "1/1\n\n"))


def middlebury(root):
    files = ["other-data/A/frame10", "other-gt-interp/A/frame10i11", "other-data/A/frame11"]
    for frame, file in enumerate(files):
        save_picture(root / f"{file}.png", 100, 120, frame)


def sintel(root, size=64):
    for rendering in ("clean", "final"):
        for frame in (1, 2):
            save_picture(root / f"{rendering}/a/frame_000{frame}.png", size, size, frame)
    header = b"PIEH" + np.array([size, size], np.int32).tobytes()
    (root / "flow/a").mkdir(parents=True)
    flow = np.tile(np.float32([1, 0]), size * size)
    (root / "flow/a/frame_0001.flo").write_bytes(header + flow.tobytes())


def coco(root, split):
    left, top, right, bottom = BOX
    images, annotations = [], []
    for number in (1, 2):
        save_picture(root / f"images/{split}/{number}.jpg", 96, 128, number)
        images.append({"id": number, "file_name": f"{number}.jpg", "height": 96, "width": 128})
        annotations.append(
            {
                "id": number,
                "image_id": number,
                "category_id": 1,
                "iscrowd": 0,
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
            }
        )
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    data = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    write(root, {f"annotations/instances_{split}.json": json.dumps(data)})


def voc(root):
    names = "1", "2"
    sides = zip(("xmin", "ymin", "xmax", "ymax"), BOX, strict=True)
    box = "".join(f"<{side}>{value}</{side}>" for side, value in sides)
    thing = f"<object><name>cat</name><difficult>0</difficult><bndbox>{box}</bndbox></object>"
    mask = Image.new("L", (128, 96))
    mask.paste(8, BOX)
    (root / "SegmentationClass").mkdir(parents=True)
    for name in names:
        save_picture(root / f"JPEGImages/{name}.jpg", 96, 128, int(name))
        mask.save(root / f"SegmentationClass/{name}.png")
        write(root, {f"Annotations/{name}.xml": f"<annotation>{thing}</annotation>"})
    splits = ["Main/trainval", *(f"Segmentation/{split}" for split in ("trainval", "val", "test"))]
    write(root, {f"ImageSets/{split}.txt": "\n".join(names) for split in splits})
