const baseUrl = location.pathname.replace(/\/?$/, "/");
const buttons = [...document.querySelectorAll("button")];
const message = document.getElementById("message");
let state;
// No key counts until its question is on the screen.
let isBusy = true;
let isFinished = false;

function showMessage(text) {
  message.textContent = text;
  message.hidden = !text;
}

function strokeWithOutline(context, path, width) {
  for (const [colour, factor] of [["#000", 2.2], ["#ff0", 1]]) {
    Object.assign(context, { strokeStyle: colour, lineWidth: factor * width });
    context.stroke(path);
  }
}

function drawCloseUp(image, { x, y }) {
  const canvas = document.getElementById("close-up");
  const context = canvas.getContext("2d");
  const zoom = canvas.width / Math.max(64, Math.sqrt(image.width * image.height) / 10);
  const centre = canvas.width / 2;
  context.reset();
  context.drawImage(image, centre - zoom * (x + 0.5), centre - zoom * (y + 0.5), zoom * image.width, zoom * image.height);
  const radius = zoom / 2 + 3;
  const marker = new Path2D();
  marker.rect(centre - radius, centre - radius, 2 * radius, 2 * radius);
  for (const [dx, dy] of [[1, 0], [-1, 0], [0, 1], [0, -1]]) {
    marker.moveTo(centre + 45 * dx, centre + 45 * dy);
    marker.lineTo(centre + 75 * dx, centre + 75 * dy);
  }
  strokeWithOutline(context, marker, 1.6);
}

function drawFrame(image, { x, y }) {
  const canvas = document.getElementById("frame");
  const scale = 1400 / Math.max(image.width, image.height);
  Object.assign(canvas, { width: scale * image.width, height: scale * image.height });
  const context = canvas.getContext("2d");
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  const marker = new Path2D();
  marker.arc(scale * (x + 0.5), scale * (y + 0.5), 26, 0, 2 * Math.PI);
  strokeWithOutline(context, marker, 4);
}

async function fetchRoute(route, options) {
  const response = await fetch(baseUrl + route, options).catch(() => {
    throw new Error("The review has ended, and every answer is saved. The same command continues it.");
  });
  if (response.status === 409) return fetchRoute("state");
  if (!response.ok) throw new Error(await response.text());
  return response;
}

async function showState(newState) {
  const { question } = newState;
  if (question) {
    const response = await fetchRoute(`frame?${new URLSearchParams({ name: question.image })}`);
    const image = await createImageBitmap(await response.blob());
    drawCloseUp(image, question);
    drawFrame(image, question);
    image.close();
    document.getElementById("image-name").textContent = question.image;
  }
  state = newState;
  document.getElementById("question").hidden = document.getElementById("classes").hidden = !question;
  document.getElementById("progress").textContent = `${state.answer_count} of ${state.question_count} answered`;
  Object.assign(document.querySelector("progress"), { max: state.question_count, value: state.answer_count });
  showMessage(question ? "" : "That was the last question. The review ends in half a minute, or with Finish.");
  document.body.dataset.questionId = state.id;
}

async function sendRequest(route, options) {
  isBusy = true;
  try {
    const response = await fetchRoute(route, options);
    isFinished = route === "finish";
    if (isFinished) showMessage("The review has ended. The terminal and the run's report show its result.");
    else await showState(await response.json());
  } catch (error) {
    showMessage(error.message);
  }
  isBusy = isFinished;
}

function performAction({ action, classId }) {
  if (isBusy || !state) return;
  sendRequest(action, { method: "POST", body: JSON.stringify({ id: state.id, class_id: classId }) });
}

async function pollEstimates() {
  let previousMarkup;
  while (!isFinished) {
    // The server has escaped every name in this markup.
    const markup = await (await fetchRoute("estimates")).text();
    if (markup !== previousMarkup) document.getElementById("estimates").innerHTML = previousMarkup = markup;
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

for (const button of buttons) {
  button.addEventListener("click", (event) => {
    if (event.detail) button.blur(); // after a mouse click, Space must skip and not repeat this answer
    performAction(button.dataset);
  });
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const isCapsLocked = event.key.length === 1 && event.getModifierState("CapsLock") && !event.shiftKey;
  const key = isCapsLocked ? event.key.toLowerCase() : event.key;
  const button = buttons.find(({ dataset }) => dataset.key === key);
  if (!button) return;
  event.preventDefault();
  if (!event.repeat) performAction(button.dataset);
});

sendRequest("state");
pollEstimates().catch((error) => isFinished || showMessage(error.message));
