from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="fd_loader",
    description="Load exactly one rank's weights, at the speed of the hardware",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["fd_loader*"]),
    package_data={"fd_loader": ["py.typed"]},
    # We are imported into FastDeploy's own process, which is Python 3.10 to 3.12 by its docs and 3.10 in its images.
    python_requires=">=3.10",
    # Paddle is an extra only: its CPU and GPU builds both install `paddle`, and a server's must stay.
    install_requires=[
        "ml_dtypes>=0.5",
        "numba>=0.60",
        "numpy>=1.26",
        "orjson>=3.9.15",
        "tqdm>=4.60",
        "xxhash>=3.0",
    ],
    extras_require={
        # Paddle imports setuptools without declaring it, and environments of Python 3.12 or of uv lack it.
        "cpu": ["paddlepaddle>=3.0", "setuptools"],
        # PyPI's GPU builds end at 2.6, which must not land on a working Paddle. Later ones are on Paddle's index.
        "gpu": ["paddlepaddle-gpu>=3.0", "setuptools", "cuda-bindings"],
        "paddleformers": ["paddleformers"],  # for its models, as targets of `load_into`
        "hub": ["huggingface_hub>=0.23"],
        "gguf": ["gguf>=0.17"],
        "torch": [],  # `.bin` files need no torch; the name stays for install scripts
    },
    entry_points={
        "console_scripts": ["fd-loader = fd_loader.cli:main"],
        "fastdeploy.model_register_plugins": ["fd_loader = fd_loader.plugin:register"],
    },
)
