"""The Sphinx site. Building it runs every example."""

from importlib.metadata import version as installed_version

from sphinx_gallery.sorting import ExplicitOrder

project = "sklearn-convkernel"
release = installed_version(project)
html_title = project
html_show_copyright = html_show_sourcelink = False

extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build", "_templates"]
templates_path = ["_templates"]
myst_heading_anchors = 3

default_role = "literal"
autodoc_typehints = "none"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py$",
    "within_subsection_order": ExplicitOrder(
        [
            "quickstart.py",
            "own_folder.py",
            "satellite_tiles.py",
            "grid_search.py",
            "regression.py",
            "calibration.py",
            "whitening.py",
            "flow_time.py",
            "features_and_kernel.py",
            "audit_model.py",
            "certified_classifier.py",
            "nonexpansive_denoiser.py",
            "capped_training.py",
            "capping.py",
            "spectra.py",
            "*",
        ]
    ),
    "run_stale_examples": True,
    "download_all_examples": False,
    "write_computation_times": False,
    "capture_repr": (),
}

html_theme = "pydata_sphinx_theme"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_theme_options = {
    "navbar_align": "left",
    "show_toc_level": 2,
    # Between two sidebars, lines of code do not fit.
    "secondary_sidebar_items": {"**": [], "benchmarks": ["page-toc"]},
}
html_sidebars = {"index": [], "benchmarks": [], "architecture": []}
