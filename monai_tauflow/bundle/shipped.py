"""The untrained bundles that come with the package. `python -m monai_tauflow.bundle.shipped` writes them again."""

from monai_tauflow.bundle.configs import bundle_texts
from monai_tauflow.bundle.folder import has_weights, write_texts
from monai_tauflow.bundle.models import SHIPPED_FOLDER
from monai_tauflow.bundle.spec import ModelSpec, Normalization, Preparation, Tiling
from monai_tauflow.data.labels import Labels


def untrained(network: str, channels: list[str], classes: list[str], terms: str) -> ModelSpec:
    """A spec whose preparation and tiling stand until training chooses them from the data."""
    labels = Labels({name: value for value, name in enumerate(["background", *classes])})
    arguments = {"spatial_dims": 2, "in_channels": len(channels), "out_channels": labels.heads, "preset": "fast"}
    preparation = Preparation([Normalization("zscore") for _ in channels])
    return ModelSpec(network, arguments, channels, labels, preparation, Tiling([224, 224]), terms=terms)


RGB = ["R", "G", "B"]
GLAS = "GlaS, by Sirinukunwattana et al. 2017. For research only; no commercial use."
MONUSEG = (
    "MoNuSeg, by Kumar et al. 2017 and 2020. Treat as for research only, and read its terms before sharing weights."
)

SHIPPED = {
    "tauflow_glas": untrained("TauFlow", RGB, ["gland"], GLAS),
    "tauflow_monuseg": untrained("TauFlow", RGB, ["nucleus"], MONUSEG),
}

if __name__ == "__main__":
    for name, spec in SHIPPED.items():
        if has_weights(SHIPPED_FOLDER / name):
            raise SystemExit(f"{SHIPPED_FOLDER / name} has been trained. Move it away first.")
        write_texts(SHIPPED_FOLDER / name, bundle_texts(name, spec))
