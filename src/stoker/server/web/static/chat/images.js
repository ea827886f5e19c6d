const LONGEST_SIDE = 2048;

/** A data: URL of a type that every engine reads, upright, and without the camera's metadata. */
export async function readImage(file) {
  const picture = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is no image that this browser can read. Use PNG, JPEG or WebP.`);
  });
  const scale = Math.min(LONGEST_SIDE / Math.max(picture.width, picture.height), 1);
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(picture.width * scale);
  canvas.height = Math.ceil(picture.height * scale);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // The engine ignores transparency, which would turn black.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(picture, 0, 0, canvas.width, canvas.height);
  picture.close();
  return canvas.toDataURL(file.type === "image/png" ? "image/png" : "image/jpeg", 0.92);
}
