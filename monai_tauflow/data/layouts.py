"""Where each supported data set keeps its files, and what they mean."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """A data set's layout.

    Args:
        expects: what the source folder holds, in words.
        images: a regular expression for an image's whole path below the source.
        masks: the same for a mask. A file that fits both is a mask.
        structure: the name of the one class, to which everything in a mask belongs. Without it, the masks decide.
        channels: their names. Without them, the images decide.
        patients: a regular expression that finds the patient in a case's name.
        patient_table: the name of a CSV file of case and patient, where the names do not tell.
        test: patterns for the official test cases.
        test_every: where there is no official test part, it is each so-manyth patient by name, from the first.
        normals: patterns for the cases without a finding, which are left out unless asked for.
    """

    title: str
    expects: str
    images: str
    masks: str
    structure: str | None = None
    channels: tuple[str, ...] | None = None
    patients: str | None = None
    patient_table: str | None = None
    test: tuple[str, ...] = ()
    test_every: int | None = None
    normals: tuple[str, ...] = ()
    credit: str = ""
    terms: str = ""


_UNCHECKED = "Treat as research only: check the authors' terms before any other use."
_MONUSEG_TEST = (
    *("2Z-A9J9", "44-2665", "69-7764", "A6-6782", "AC-A2FO", "AO-A0J2", "CU-A0YN"),
    *("EJ-A46H", "FG-A4MU", "GL-6846", "HC-7209", "HT-8564", "IZ-8196", "ZF-A9R5"),
)

LAYOUTS = {
    "folder": Layout(
        title="",
        expects="images/NAME.png and masks/NAME.png",
        images=r"images/.+",
        masks=r"masks/.+",
    ),
    "glas": Layout(
        title="GlaS",
        expects="train_1.bmp and train_1_anno.bmp",
        images=r"(.*/)?(train|test[AB])_\d+\.\w+",
        masks=r"(.*/)?(train|test[AB])_\d+_anno\.\w+",
        structure="gland",
        patient_table="Grade.csv",
        test=("test*",),
        credit="GlaS, Sirinukunwattana et al. 2017.",
        terms="Research only; no commercial use.",
    ),
    "monuseg": Layout(
        title="MoNuSeg",
        expects="TCGA-….tif, and TCGA-….xml or masks/TCGA-….png",
        images=r"(.*/)?TCGA-[^/]+",
        masks=r"(.*/)?(TCGA-[^/]+\.xml|[^/]*(mask|label|annotation)[^/]*/TCGA-[^/]+)",
        structure="nucleus",
        patients=r"TCGA-\w+-\w+",
        test=tuple(f"TCGA-{patient}-*" for patient in _MONUSEG_TEST),
        credit="MoNuSeg, Kumar et al. 2017 and 2020.",
        terms=_UNCHECKED,
    ),
    "busi": Layout(
        title="BUSI",
        expects="benign/benign (1).png and benign/benign (1)_mask.png",
        images=r"(.*/)?(benign|malignant|normal) \(\d+\)\.\w+",
        masks=r"(.*/)?(benign|malignant|normal) \(\d+\)_mask(_\d+)?\.\w+",
        structure="lesion",
        channels=("ultrasound",),
        test_every=5,
        normals=("normal *",),
        credit="BUSI, Al-Dhabyani et al. 2020.",
        terms=_UNCHECKED,
    ),
    "lgg": Layout(
        title="LGG",
        expects="TCGA_…/TCGA_…_1.tif and TCGA_…/TCGA_…_1_mask.tif",
        images=r"(.*/)?TCGA_\w+_\d+\.\w+",
        masks=r"(.*/)?TCGA_\w+_\d+_mask\.\w+",
        structure="lesion",
        channels=("pre-contrast", "FLAIR", "post-contrast"),
        patients=r"TCGA_[^_]+_[^_]+",
        test_every=5,
        credit="LGG segmentation, Buda et al. 2019.",
        terms=_UNCHECKED,
    ),
}
