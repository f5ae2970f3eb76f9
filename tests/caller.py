"""A visitor without a browser: the calls that kvdemo/web/api makes, over HTTP."""

import json
import uuid

import httpx2


class Caller:
    def __init__(self, url):
        self._http = httpx2.Client(base_url=url, timeout=180, trust_env=False)
        config = self._http.get("config").json()
        [self._work] = (event for event in config["dependencies"] if "submit" in dict(event["targets"]).values())
        self.new_token = lambda: None  # gives each order's token for ZeroGPU's quota
        self.session, self.secret, self.number, self.messages = uuid.uuid4().hex, uuid.uuid4().hex, 0, []
        beat = self._http.build_request("GET", f"gradio_api/heartbeat/{self.session}")
        self._heartbeat = self._http.send(beat, stream=True)

    def call(self, name, **arguments):
        body = {"component_id": self._work["targets"][0][0], "fn_name": "call", "session_hash": self.session}
        reply = self._http.post(
            "gradio_api/component_server/", json={**body, "data": {"name": name, "arguments": arguments}}
        )
        return json.loads(reply.json())

    def tell(self, name, **arguments):
        return self.call(name, task=self.task, **arguments)["result"]

    def start(self, request, kind="run", answered=None):
        """With `answered`, a list of ratios, the slider's other ratios follow the run."""
        self.number, self.messages = self.number + 1, []
        self.task = {"secret": self.secret, "kind": kind, "number": self.number}
        self._event = {"order": {"task": self.task, "request": request, "answered": answered}}
        return self._submit()

    def _submit(self):
        body = {"data": [], "fn_index": self._work["id"], "session_hash": self.session, "event_data": self._event}
        headers = {"X-IP-Token": token} if (token := self.new_token()) else {}
        self._http.post("gradio_api/queue/join", json=body, headers=headers).raise_for_status()
        return self

    def of(self, kind):
        return [message for message in self.messages if message["type"] == kind]

    def until(self, condition):
        while not (condition() or self.of("done") or self.of("error")):
            self.messages += (pulled := self.tell("pull", received=len(self.messages)))
            if pulled and pulled[-1]["type"] == "renew":
                self._submit()
        return self

    def finish(self):
        """Wait for the end, and return the report, if there is one."""
        self.until(lambda: False)
        self.wait_for_gradio()
        return self.report

    def wait_for_gradio(self):
        """Until the event that carried the order has ended."""
        with self._http.stream("GET", "gradio_api/queue/data", params={"session_hash": self.session}) as events:
            next((line for line in events.iter_lines() if "close_stream" in line), None)

    @property
    def report(self):
        """Without its masks."""
        if not self.of("finished"):
            return None
        [prompt], [finished] = self.of("prompt"), self.of("finished")
        request = {**prompt["request"], "ratio_changes": finished["ratio_changes"]}
        return {"request": request, "context_ids": prompt["context_ids"], **finished["results"]}

    @property
    def slider_ratios(self):
        """The ratios that slider runs have answered, in order."""
        starts = [run["messages"][0]["lanes"] for run in self.of("slider_run")]
        return [next(lane["spec"]["ratio"] for lane in lanes if lane["movable"]) for lanes in starts]

    def close(self):
        """Close the tab."""
        self._heartbeat.close()
        self._http.close()
