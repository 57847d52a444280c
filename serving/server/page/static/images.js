// The images that wait to be sent with the next message: chosen, pasted or dropped.

import { byId, element } from "./dom.js";

// Each request carries the whole conversation, so a large file is sent as a smaller JPEG.
const [KEPT_BYTES, LONGEST_SIDE, SHOWN_SIDE] = [1 << 20, 2048, 256];
const KEPT_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

let waiting = []; // each has a data URL and its picture
let reading = Promise.resolve();

// A canvas loads nothing, so the page's policy can go on forbidding images from anywhere else.
function drawn(bitmap, side) {
  const scale = Math.min(1, side / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((size) => Math.ceil(size * scale));
  const canvas = element("canvas", { width, height, role: "img" });
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

async function attach(file) {
  const bitmap = await createImageBitmap(file);
  const isKept = file.size <= KEPT_BYTES && KEPT_TYPES.includes(file.type);
  const url = isKept ? await dataUrl(file) : drawn(bitmap, LONGEST_SIDE).toDataURL("image/jpeg", 0.92);
  const image = { url, view: drawn(bitmap, SHOWN_SIDE) };
  image.view.ariaLabel = file.name;
  const label = `Remove ${file.name}`;
  const remove = element("button", { type: "button", title: label, "aria-label": label }, [image.view]);
  remove.onclick = () => {
    waiting = waiting.filter((each) => each !== image);
    remove.remove();
    byId("message").focus();
  };
  waiting.push(image);
  byId("attached").append(remove);
}

function attachAll(files) {
  byId("unreadable").textContent = "";
  for (const file of files) {
    const complain = () => (byId("unreadable").textContent = `${file.name} is not an image that this browser can read.`);
    reading = reading.then(() => attach(file)).catch(complain);
  }
}

export async function takeImages() {
  await reading;
  byId("attached").replaceChildren();
  return waiting.splice(0);
}

export function startImages() {
  const [view, files] = [byId("chat-view"), byId("files")];
  const receive = (event, { files: given }) => {
    if (!given.length) return;
    event.preventDefault();
    attachAll(given);
  };
  byId("attach").hidden = false;
  byId("attach").onclick = () => files.click();
  files.onchange = () => {
    attachAll(files.files);
    files.value = "";
  };
  view.onpaste = (event) => receive(event, event.clipboardData);
  view.ondrop = (event) => receive(event, event.dataTransfer);
  view.ondragover = (event) => event.dataTransfer.types.includes("Files") ? event.preventDefault() : undefined;
}
