// The page of `hitfinder label`.

const KEY_ACTIONS = { h: "hit", m: "maybe", x: "miss", u: "undo", backspace: "undo", arrowleft: "back", arrowright: "skip" };

const plot = $("frame").appendChild(createElement("div", { className: "plot" }));
const viewer = new Viewer($("frame"), plot, { Peaks: true, Rings: false, Mask: true }, true);
let state, position, prefetched;
let isFrameShown = false; // whether the frame at `position` is on the screen

async function postJson(route, body = {}) {
  const headers = { "X-Hitfinder-Token": $("frame").dataset.token };
  const response = await fetch(`api/${route}`, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const fetchFrame = (framePosition, window) => postJson("frame", { position: framePosition, window });

/** Show the frame at `newPosition`, or the end message after the last, and prefetch the next. */
async function showFrame(newPosition) {
  position = Math.min(Math.max(newPosition, 0), state.labels.length);
  isFrameShown = false;
  const shownPosition = position;
  if (position === state.labels.length) {
    await viewer.showImage(null);
    setText($("caption"), "That was the last frame. Every label is saved; stop the command with Ctrl-C.");
    setText($("reason"), "");
    setText($("frame-name"), "");
  } else {
    const frame = (prefetched?.position === position && (await prefetched.frame)) || (await fetchFrame(position));
    const fetchDetail = async (window) => DisplayImage.decode((await fetchFrame(shownPosition, window)).image);
    await viewer.showImage(await DisplayImage.decode(frame.image), frame, fetchDetail);
    setText($("caption"), `The model says ${frame.verdict}: ${describeFrame(frame)}`);
    setText($("reason"), frame.reason);
    setText($("frame-name"), `${frame.name} (${formatInteger(position + 1)} of ${formatInteger(state.labels.length)})`);
    $("frame").dataset.index = frame.index;
    isFrameShown = true;
    if (position + 1 < state.labels.length) {
      prefetched = { position: position + 1, frame: fetchFrame(position + 1).catch(() => null) };
    }
  }
  for (const button of $("keys").querySelectorAll("button")) {
    button.ariaPressed = button.value === state.labels[position];
    if (button.value === "undo") button.disabled = !state.undoable;
  }
  setText($("progress"), `${formatInteger(state.labels.filter(Boolean).length)} labelled`);
}

/** `action` is "start", "back", "skip", "undo" or the label for the current frame. */
async function runAction(action) {
  if (action === "start") {
    state = await postJson("state");
    // After a page reload, continue at the first unlabelled frame.
    return showFrame(state.undoable ? Math.max(state.labels.indexOf(null), 0) : 0);
  }
  if (action === "back" || action === "skip") return showFrame(position + (action === "skip" ? 1 : -1));
  if (action === "undo") {
    const undone = await postJson("undo");
    state = await postJson("state");
    return showFrame(undone.position ?? position);
  }
  if (!isFrameShown) return showFrame(position);
  state = await postJson("label", { position, label: action });
  return showFrame(position + 1);
}

// Actions run in sequence, so that each key applies to the frame that the previous key led to.
let actionQueue = Promise.resolve();
function enqueueAction(action) {
  actionQueue = actionQueue
    .then(() => runAction(action))
    .then(() => ($("warning").hidden = true))
    .catch((error) => {
      $("warning").hidden = false;
      setText($("warning"), `Not done: ${error.message}. Is hitfinder label still running?`);
    });
}

$("keys").onclick = ({ target }) => target.value && enqueueAction(target.value);
document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const action = hasModifier ? key === "z" && "undo" : KEY_ACTIONS[key];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) enqueueAction(action); // auto-repeat must not label frames that were never shown
};
enqueueAction("start");
