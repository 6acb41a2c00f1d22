"""The entry points of the real detectors."""

import json
import math
import re

import pytest
from PIL import Image

import made_up_data
from clones import Checkout


@pytest.mark.cuda
@pytest.mark.parametrize("pooler", ["RoIAlign", "RoIPoolF"])
def test_detectron_trains_evaluates_and_draws(tmp_path, pooler):
    needs = ["cv2", "matplotlib", "pycocotools", "scipy", "six", "yaml"]
    project = Checkout("roytseng-tw/Detectron.pytorch", tmp_path / "project", needs)
    for split in ("train2017", "val2017"):
        made_up_data.coco(project.root / "data/coco", split)
    config = "--cfg configs/baselines/e2e_mask_rcnn_R-50-FPN_1x.yaml"
    settings = (
        f"--set FAST_RCNN.ROI_XFORM_METHOD {pooler} MODEL.LOAD_IMAGENET_PRETRAINED_WEIGHTS False "
        "NUM_GPUS 1 TRAIN.IMS_PER_BATCH 1 TRAIN.SCALES (96,) TRAIN.BATCH_SIZE_PER_IM 16 "
        "SOLVER.BASE_LR 1e-9 SOLVER.MAX_ITER 2 TEST.SCALE 96 TEST.RPN_POST_NMS_TOP_N 8 "
        "TEST.DETECTIONS_PER_IM 4 TEST.SCORE_THRESH 0.0"
    )
    output = project.run(
        f"tools/train_net_step.py --dataset coco2017 {config} --bs 1 --nw 1 {settings}"
    )
    assert math.isfinite(float(re.search(r"\bloss: (\S+),", output)[1]))
    checkpoint = project.only("Outputs/*/*/ckpt/*.pth").relative_to(project.root)
    trained = f"{config} --load_ckpt {checkpoint} --output_dir out"

    soft = "TEST.SOFT_NMS.ENABLED True"
    project.run(f"tools/test_net.py --dataset coco2017 {trained} {settings} {soft}")
    assert json.loads(project.only("out/segmentations_*_results.json").read_text())

    # Only sure detections are drawn.
    project.run_code(f"""
        import torch

        checkpoint = torch.load("{checkpoint}")
        checkpoint["model"]["Box_Outs.cls_score.weight"].zero_()
        checkpoint["model"]["Box_Outs.cls_score.bias"][1] = 20
        checkpoint["model"]["Box_Outs.bbox_pred.weight"].zero_()
        torch.save(checkpoint, "{checkpoint}")
    """)
    picture = "data/coco/images/val2017/1.jpg"
    project.run(f"tools/infer_simple.py --dataset coco {trained} --images {picture} {settings}")
    assert project.only("out/1.pdf").stat().st_size > 0


@pytest.mark.parametrize("branch", ["", ", branch pytorch-1.0"], ids=["master", "pytorch-1.0"])
@pytest.mark.parametrize("pooling", ["align", "pool"])
def test_faster_rcnn_trains_and_draws(tmp_path, branch, pooling, device):
    needs = ["cv2", "easydict", "imutils", "pycocotools", "scipy", "yaml"]
    project = Checkout(f"jwyang/faster-rcnn.pytorch{branch}", tmp_path / "project", needs)
    made_up_data.voc(project.root / "data/VOCdevkit2007/VOC2007")
    made_up_data.save_picture(project.root / "pictures/a.jpg", 96, 128)
    config = project.root / "cfgs/res101.yml"
    small = "TRAIN:\n  SCALES: !!python/tuple [256]\n"
    text = config.read_text().replace("TRAIN:\n", small).replace("BATCH_SIZE: 128", "BATCH_SIZE: 8")
    smaller = "TEST:\n  SCALES: !!python/tuple [96]\n  RPN_POST_NMS_TOP_N: 8\n"
    text = text.replace("TEST:\n", smaller)
    config.write_text(text.replace("POOLING_MODE: align", f"POOLING_MODE: {pooling}"))
    project.run_code("""
        import os, torch, torchvision

        os.makedirs("data/pretrained_model")
        backbone = torchvision.models.resnet101(zero_init_residual=True)
        torch.save(backbone.state_dict(), "data/pretrained_model/resnet101_caffe.pth")
    """)
    common = f"--dataset pascal_voc --net res101 {'--cuda' if device == 'cuda' else ''}"
    output = project.run(f"trainval_net.py {common} --bs 2 --nw 1 --lr 1e-6 --epochs 1")
    assert math.isfinite(float(re.search(r"\] loss: (\S+),", output)[1]))
    project.run(
        f"demo.py {common} --cfg cfgs/res101.yml --load_dir models --image_dir pictures "
        "--checksession 1 --checkepoch 1 --checkpoint 1"
    )
    assert Image.open(project.root / "pictures/a_det.jpg").size == (128, 96)
