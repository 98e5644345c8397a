"""Package metadata: the version is that of the torch being built against, which it then pins."""

import importlib.metadata


def dynamic_metadata(settings: object, project: object) -> dict[str, object]:
    try:
        version = importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit("Install torch first, or leave out --no-build-isolation.") from None
    return {"version": version, "dependencies": [f"torch=={version}"]}
