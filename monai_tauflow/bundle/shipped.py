"""The untrained bundles that come with the package. `python -m monai_tauflow.bundle.shipped` writes them again."""

from monai_tauflow.bundle.configs import bundle_texts
from monai_tauflow.bundle.folder import has_weights, write_texts
from monai_tauflow.bundle.models import SHIPPED_FOLDER
from monai_tauflow.bundle.spec import ModelSpec, Normalization, Preparation, Tiling
from monai_tauflow.data.labels import Labels
from monai_tauflow.data.layouts import LAYOUTS, Layout


def untrained(network: str, data: Layout) -> ModelSpec:
    """A spec for a data set of one structure. Its preparation and tiling stand until training chooses them."""
    channels, labels = list(data.channels or "RGB"), Labels({"background": 0, data.structure or "foreground": 1})
    arguments = {"spatial_dims": 2, "in_channels": len(channels), "out_channels": labels.heads, "preset": "fast"}
    preparation = Preparation([Normalization("zscore") for _ in channels])
    terms = f"{data.credit} {data.terms}"
    return ModelSpec(network, arguments, channels, labels, preparation, Tiling([224, 224]), terms=terms)


SHIPPED = {
    "tauflow_glas": untrained("TauFlow", LAYOUTS["glas"]),
    "tauflow_monuseg": untrained("TauFlow", LAYOUTS["monuseg"]),
    "smn_busi": untrained("SMN", LAYOUTS["busi"]),
    "smn_lgg": untrained("SMN", LAYOUTS["lgg"]),
}

if __name__ == "__main__":
    for name, spec in SHIPPED.items():
        if has_weights(SHIPPED_FOLDER / name):
            raise SystemExit(f"{SHIPPED_FOLDER / name} has been trained. Move it away first.")
        write_texts(SHIPPED_FOLDER / name, bundle_texts(name, spec))
