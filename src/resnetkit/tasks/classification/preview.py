"""Images as a classifier gets them by default, for `check --report`. This imports no torch."""

from PIL import Image

from resnetkit.config import architectures
from resnetkit.config.card import Preprocessing
from resnetkit.config.recipes import RecipeContext
from resnetkit.data import pictures
from resnetkit.data.dataset import Dataset, Split
from resnetkit.data.transforms.preprocess import fit
from resnetkit.tasks.classification import recipes


class ClassifierPreview(pictures.InputPreview):
    """The view that validation and `predict` use, after `train` with no options."""

    def __init__(self, dataset: Dataset, short_side: int | None) -> None:
        name = "paper" if dataset.small_images else "finetune"
        model = recipes.default_network(name, {}, dataset.size, dataset.small_images)
        context = RecipeContext(
            architecture=architectures.parse(model),
            images=dataset.size,
            side=short_side,
            fixed_size=dataset.small_square_side,
            mirrorable=dataset.mirrorable,
            accelerated=False,
            device_memory=0,
        )
        recipe = recipes.resolve({"name": name, "model": model}, context)
        size = recipe.test_size
        self.preprocessing = Preprocessing(size=size, resize=recipe.input.resize)
        # Tiny inputs are enlarged by a whole factor, so that each of their pixels shows.
        self.side = size * max(1, pictures.SIDE // size)
        self.description = (
            f"By default the network gets each image scaled to {size} by {size} px, with nothing "
            f"cut off. Training varies the images at random, at {recipe.data.size} px."
        )

    def picture(self, split: Split, index: int, label: int | None) -> Image.Image:
        pixels = fit(split.image(index, self.preprocessing.short_side), self.preprocessing)
        return Image.fromarray(pixels).resize((self.side, self.side), Image.Resampling.NEAREST)
