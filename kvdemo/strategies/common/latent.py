"""For the strategies that treat keys and values apart."""

from kvdemo.parts import ModelSpec, RequestError


def refuse_latent(spec: ModelSpec) -> None:
    if any(layer.latent for layer in spec.layers):
        raise RequestError(
            "It changes keys and values apart, and this model's latent attention stores one vector "
            "for both. Choose another strategy."
        )
