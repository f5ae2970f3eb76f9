"""Makes the README's recording and the docs' screenshot from the real page. `make recording`."""

import io

from driver import ROOT, Visitor, chromium, serve
from PIL import Image

import kvdemo

# Where the pointer drags the slider, and for how many milliseconds each frame stays.
PATH = [(50, 1600), (60, 400), (70, 400), (75, 1400), (80, 400), (85, 600), (90, 2000), (95, 2600)]


def main():
    with serve([kvdemo.Request.model]) as app, chromium() as browser:
        visitor = Visitor(browser, app.url, viewport={"width": 1280, "height": 1300})
        page, mouse = visitor.page, visitor.page.mouse
        visitor.wait_for_slider_runs()
        visitor.heatmap(3, "attention")
        page.screenshot(path=ROOT / "assets/screenshot.png", full_page=True)

        track, verdict = visitor["#ratio input[type=range]"].bounding_box(), visitor["#verdict"].bounding_box()
        bottom = visitor["#lane-0 .kv-context"].bounding_box()
        clip = {
            "x": 0,
            "y": verdict["y"] - 4,
            "width": 1280,
            "height": bottom["y"] + bottom["height"] + 6 - verdict["y"],
        }

        def point_at(percent):
            mouse.move(
                track["x"] + 10 + (track["width"] - 20) * percent / 99, track["y"] + track["height"] / 2, steps=3
            )

        point_at(90)
        mouse.down()
        frames = []
        for percent, _ in PATH:
            point_at(percent)
            page.wait_for_timeout(700)
            frames.append(Image.open(io.BytesIO(page.screenshot(clip=clip))))
        durations = [milliseconds for _, milliseconds in PATH]
        # Lossless, because a GIF's 256 colours would change what the maps' colours mean.
        frames[0].save(
            ROOT / "assets/recording.webp", save_all=True, append_images=frames[1:], duration=durations, lossless=True
        )


if __name__ == "__main__":
    main()
