import timm
import torch
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV2

images = torch.randn(4, 3, 32, 32)


def new_vit():
    sizes = {"img_size": 32, "embed_dim": 12, "depth": 1, "num_heads": 3}
    return timm.create_model("vit_tiny_patch16_224", num_classes=3, **sizes)


# %% a model as the function, and its features as a method
model = new_vit().eval()
with torch.no_grad():
    result = [*ex.map(model, images.split(2)), *ex.map(model.forward_features, images.split(2))]

# %% feature maps of a global backbone
backbone = timm.create_model("mobilenetv3_small_050", features_only=True, out_indices=(0, 2)).eval()
with torch.no_grad():
    result = list(ex_all.map(lambda batch: backbone(batch), images.split(2)))

# %% training with timm's optimizer and moving average
model = new_vit()
optimizer = create_optimizer_v2(model, "sgd", lr=0.01, weight_decay=0.01)


def train(model, optimizer, average, images, labels):
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        average.update(model)
    return model, average


average = ModelEmaV2(model, decay=0.5)
model, average = ex.submit(train, model, optimizer, average, images, torch.tensor([0, 1, 2, 0])).result()
result = model(images), average.module(images)
