"""The entry points of the real projects for optical flow and frame interpolation."""

import re

import numpy as np
import pytest
from PIL import Image

import made_up_data
from clones import Checkout
from repositories import write


@pytest.fixture
def dain(tmp_path):
    return Checkout("baowenbo/DAIN", tmp_path / "project", ["scipy"])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("command", "frames"),
    [
        ("demo_MiddleBury.py", 1),
        ("demo_MiddleBury_slowmotion.py --netName DAIN_slowmotion --time_step 0.25", 5),
    ],
    ids=["demo", "slowmotion"],
)
def test_dain_interpolates(dain, command, frames):
    made_up_data.middlebury(dain.root / "MiddleBurySet")
    assert "gets the defaults of torch 1.0" in dain.run(command)
    results = dain.root.glob("MiddleBurySet/other-result-author/*/A/*.png")
    assert [Image.open(path).size for path in results] == [(120, 100)] * frames


@pytest.mark.cuda
def test_dain_trains(dain):
    made_up_data.vimeo(dain.root / "vimeo")
    dain.run_code("""
        import os, torch, PWCNet

        torch.save(PWCNet.pwc_dc_net().state_dict(), "PWCNet/pwc_net.pth.tar")
        os.makedirs("MegaDepth/checkpoints/test_local", exist_ok=True)
        torch.save({}, "MegaDepth/checkpoints/test_local/best_generalization_net_G.pth")
    """)
    output = dain.run("train.py --datasetPath vimeo --batch_size 1 --lr 0.0005 --numEpoch 1 -w 1")
    assert "Finish Training" in output
    assert np.isfinite(np.loadtxt(dain.only("model_weights/*/log.txt"), delimiter=",")).all()


@pytest.mark.cuda
def test_dain_warps_by_zero_flow_to_the_same_features(dain):
    script = """
        import torch, PWCNet

        network = PWCNet.pwc_dc_net().cuda()
        for level in (2, 3, 4, 5):
            x = torch.rand(1, 8, 256 >> level, 448 >> level).cuda()
            print("error", (network.warp(x, 0 * x[:, :2]) - x).abs().max().item())
    """
    errors = [
        [float(error) for error in re.findall(r"error (.*)", output)]
        for output in (dain.run_code(script), dain.run("--written-for-torch 1.3 our_script.py"))
    ]
    assert max(errors[0]) < 1e-4
    assert min(errors[1]) > 0.5


@pytest.mark.cuda
def test_flownet2_trains_and_infers(tmp_path):
    needs = ["tensorboardX", "setproctitle", "colorama", "pytz", "matplotlib", "tqdm"]
    project = Checkout("NVIDIA/flownet2-pytorch", tmp_path / "project", needs)
    made_up_data.sintel(project.root / "sintel")  # it skips files with "test" in their path
    project.run(
        "main.py --batch_size 1 --model FlowNet2 --loss=L1Loss --optimizer=Adam "
        "--optimizer_lr=1e-4 --training_dataset MpiSintelFinal --training_dataset_root sintel "
        "--validation_dataset MpiSintelClean --validation_dataset_root sintel "
        "--crop_size 64 64 --total_epochs 1 --number_workers 1"
    )
    project.run(
        "main.py --inference --model FlowNet2 --save_flow --inference_dataset MpiSintelClean "
        "--inference_dataset_root sintel --resume work/FlowNet2_train-checkpoint.pth.tar "
        "--number_workers 1"
    )
    flow = made_up_data.read_flow(project.only("work/inference/*/*.flo"))
    assert flow.shape == (64, 64, 2)
    assert np.isfinite(flow).all()


@pytest.fixture
def sampler(tmp_path):
    return Checkout("ClementPinard/Pytorch-Correlation-extension", tmp_path / "project", ["tqdm"])


@pytest.mark.cuda
def test_the_sampler_agrees_between_devices(sampler):
    assert sampler.run("check.py forward backward").count("Ok") >= 2


def test_the_sampler_checks_its_gradients_and_times_itself(sampler, device):
    assert "Ok" in sampler.run(f"grad_check.py {device}")
    assert "Backward" in sampler.run(f"benchmark.py {device} -d float -b 1 -c 8 --runs 2")


@pytest.mark.cuda
def test_pwc_net_infers(tmp_path):
    project = Checkout("NVlabs/PWC-Net", tmp_path / "project", ["cv2", "scipy"])
    save = "import torch, models; torch.save(models.pwc_dc_net().state_dict(), 'pwc_net.pth.tar')"
    project.run_code(save, "PyTorch")
    output = project.run("script_pwc.py data/frame_0010.png data/frame_0011.png a.flo", "PyTorch")
    assert "gets the defaults of torch 0.4" in output
    flow = made_up_data.read_flow(project.root / "PyTorch/a.flo")
    assert flow.shape == (436, 1024, 2)
    assert np.isfinite(flow).all()


@pytest.mark.cuda
def test_video_consistency_computes_flow_and_trains(tmp_path):
    name = "phoenix104104/fast_blind_video_consistency"
    project = Checkout(name, tmp_path / "project", ["cv2", "tensorboardX"])
    for folder in ("input", "processed/task"):
        for frame in range(3):
            path = project.root / f"data/train/{folder}/set/video/0000{frame}.jpg"
            made_up_data.save_picture(path, 80, 96, frame)
    write(project.root, {"lists/set_train.txt": "video", "lists/train_tasks_one.txt": "set task"})
    project.run_code("""
        import argparse, os, torch, torchvision, networks

        flownet = networks.FlowNet2(argparse.Namespace(rgb_max=1.0, fp16=False, grads={}))
        checkpoint = {"state_dict": flownet.state_dict()}
        torch.save(checkpoint, "pretrained_models/FlowNet2_checkpoint.pth.tar")
        folder = os.path.join(torch.hub.get_dir(), "checkpoints")
        os.makedirs(folder)
        name = os.path.basename(torchvision.models.VGG16_Weights.IMAGENET1K_V1.url)
        torch.save(torchvision.models.vgg16().state_dict(), os.path.join(folder, name))
    """)
    project.run("compute_flow_occlusion.py -dataset set -phase train")
    flow = made_up_data.read_flow(project.root / "data/train/fw_flow/set/video/00001.flo")
    assert flow.shape == (80, 96, 2)
    project.run(
        "train.py -datasets_tasks one -crop_size 64 -sample_frames 3 -batch_size 1 "
        "-train_epoch_size 1 -epoch_max 1 -threads 1"
    )
    assert project.only("checkpoints/*/model_epoch_1.pth").stat().st_size > 0
