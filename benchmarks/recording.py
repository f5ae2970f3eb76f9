"""Makes the README's recording and the docs' screenshot from the real page. `make recording`."""

import io

from driver import ROOT, Visitor, chromium, new_context, serve
from PIL import Image

import kvdemo

# Where the pointer drags the slider, and for how many milliseconds each frame stays.
PATH = [
    (90, 2400),
    (85, 400),
    (70, 400),
    (60, 400),
    (50, 1600),
    (70, 400),
    (80, 400),
    (85, 1600),
    (95, 1600),
    (98, 2400),
]


def main():
    with serve([kvdemo.Request.model]) as app, chromium() as browser:
        visitor = Visitor(new_context(browser).new_page(), app.url)
        page, mouse = visitor.page, visitor.page.mouse
        visitor.wait_for_slider_runs()
        visitor.heatmap(3, "attention")
        page.screenshot(path=ROOT / "assets/screenshot.png")
        track = visitor["#ratio input[type=range]"].bounding_box()

        def point_at(percent):
            x = track["x"] + 10 + (track["width"] - 20) * percent / 99
            mouse.move(x, track["y"] + track["height"] / 2, steps=3)

        point_at(PATH[0][0])
        mouse.down()
        frames = []
        for percent, _ in PATH:
            point_at(percent)
            page.wait_for_timeout(700)
            frames.append(Image.open(io.BytesIO(page.screenshot())))
        durations = [milliseconds for _, milliseconds in PATH]
        # Lossless, because a GIF's 256 colours would change what the maps' colours mean.
        frames[0].save(
            ROOT / "assets/recording.webp", save_all=True, append_images=frames[1:], duration=durations, lossless=True
        )


if __name__ == "__main__":
    main()
