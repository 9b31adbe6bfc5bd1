"""Seeded crops of the photographs that come with scikit-learn, scikit-image and matplotlib."""

import matplotlib.cbook
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision.transforms.functional import normalize, to_tensor


def crops(count, seed, side=224):
    """Each is a sample of one normalized image. They take the eight photographs in turn."""
    portrait = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    own = (skimage.data.astronaut, skimage.data.chelsea, skimage.data.coffee, skimage.data.rocket)
    images = [*load_sample_images().images, portrait, *(load() for load in own)]
    images.append(skimage.data.stereo_motorcycle()[0])
    photos = [to_tensor(image.copy()) for image in images]
    random = torch.Generator().manual_seed(seed)

    def draw(low, high):
        return int(torch.randint(low, high + 1, (), generator=random))

    samples = []
    for number in range(count):
        photo = photos[number % len(photos)]
        size = draw(min(photo.shape[1:]) * 2 // 5, min(photo.shape[1:]))
        top, left = (draw(0, whole - size) for whole in photo.shape[1:])
        crop = photo[None, :, top : top + size, left : left + size]
        crop = F.interpolate(crop, side, mode="bilinear", antialias=True)
        samples.append(
            (normalize(crop, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]).contiguous(),)
        )
    return samples
